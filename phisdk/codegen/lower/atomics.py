"""Every atomic operation, on every dtype, as a loop around one compare-and-swap."""

from __future__ import annotations

from phisdk.codegen.lower.statements import CompareAndSwap, Set
from phisdk.core.dtype import DataType
from phisdk.ir.builder import Builder
from phisdk.ir.expr import Expr, call
from phisdk.ir.statements import Atomic, Break, Loop, Store
from phisdk.ir.tiles import bitcast, literal, load, select, store
from phisdk.ir.unsigned import integer_of_size, unsigned_maximum, unsigned_minimum, zero_extended

_UNSIGNED = {"unsigned_maximum": unsigned_maximum, "unsigned_minimum": unsigned_minimum}


def _updated(statement: Atomic, old: Expr) -> Expr:
    operation, value = statement.operation, statement.access.args[3]
    if operation == "exchange":
        return value
    if statement.expected is not None:
        bits = integer_of_size(old.dtype.itemsize)
        return select(bitcast(old, bits).eq(bitcast(statement.expected, bits)), value, old)
    if operation in _UNSIGNED:
        return _UNSIGNED[operation](old, value)
    if old.dtype is DataType.bool and operation == "add":
        return old | value
    return call(operation, old, value).to(old.dtype)


def plain_update(builder: Builder, statement: Atomic) -> None:
    """For memory that nothing else touches meanwhile."""
    base, offset, mask, value = statement.access.args
    old = builder.tile(value.dtype)
    builder.add(Set.here(old, load(base, offset, value.dtype, mask)))
    builder.add(Store((), (store(base, offset, _updated(statement, old.value), mask),)))
    if statement.result:
        builder.add(Set.here(statement.result, old.value))


def atomic_update(builder: Builder, statement: Atomic) -> None:
    """A value of under 32 bits is updated within the aligned word that holds it."""
    base, offset, mask, value = statement.access.args
    dtype = value.dtype
    bits, word_dtype = integer_of_size(dtype.itemsize), integer_of_size(max(dtype.itemsize, 4))
    shift = literal(0, word_dtype)
    if bits is not word_dtype:
        address = base + offset.to(DataType.int64) * dtype.itemsize
        base, offset = address & -4, literal(0, DataType.int32)
        shift = (address & 3).to(word_dtype) * 8

    word, seen = builder.tile(word_dtype), builder.tile(word_dtype)
    old_bits = (word.value >> shift).to(bits)
    old = old_bits.ne(0) if dtype is DataType.bool else bitcast(old_bits, dtype)
    new = _updated(statement, old)
    new_bits = new.to(bits) if dtype is DataType.bool else bitcast(new, bits)
    new_word = word.value ^ (zero_extended(old_bits ^ new_bits, word_dtype) << shift)

    builder.add(Set.here(word, load(base, offset, word_dtype, mask)))
    with builder.when(mask):
        with builder.into([]) as attempt:
            builder.add(CompareAndSwap(seen, store(base, offset, new_word), word.value))
            with builder.when(seen.value.eq(word.value)):
                builder.add(Break())
            builder.add(Set.here(word, seen.value))
        builder.add(Loop(attempt))
    if statement.result:
        builder.add(Set.here(statement.result, old))
