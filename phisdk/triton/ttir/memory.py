"""Pointers, loads, stores and atomics, and what a kernel reports: assertions and prints."""

from __future__ import annotations

from phisdk.core.dtype import DataType
from phisdk.ir.combiners import combiner_for
from phisdk.ir.expr import Expr
from phisdk.ir.statements import PROGRAM_IDS, Abort, Atomic, Barrier, Print, Store
from phisdk.ir.tiles import TRUE, Tile, axes_in, buffer, coordinates, load, store
from phisdk.ir.unsigned import zero_extended
from phisdk.triton.ttir.floats import widened
from phisdk.triton.ttir.parser import Operation, Type
from phisdk.triton.ttir.translator import ERRORS, NO_OFFSET, Translator, Value, rule

_INT64 = DataType.int64
_ATOMICS = {
    "add": "add", "fadd": "add", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
    "max": "maximum", "min": "minimum", "umax": "unsigned_maximum", "umin": "unsigned_minimum",
    "exch": "exchange",
}  # fmt: skip


@rule("tt.addptr")
def _advance(_: Translator, __: Operation, pointer: Value, offset: Value) -> Value:
    step = offset.expr.to(_INT64)
    return pointer.holding(step if pointer.expr is NO_OFFSET else pointer.expr + step)


def _address(pointer: Value) -> Expr:
    return pointer.base + pointer.expr * pointer.type.dtype.itemsize


@rule("tt.ptr_to_int")
def _to_integer(_: Translator, __: Operation, pointer: Value) -> Value:
    return Value(Type(pointer.shape, "i64"), _address(pointer))


@rule("tt.int_to_ptr")
def _to_pointer(_: Translator, operation: Operation, address: Value) -> Value:
    return Value(operation.type, NO_OFFSET, address.expr)


@rule("tt.load")
def _load(translator: Translator, operation: Operation, pointer: Value, *masking: Value) -> Value:
    loaded = load(pointer.base, pointer.expr, pointer.type.dtype, *(x.expr for x in masking))
    if operation.attribute("isVolatile") == "true":
        translator.add(Barrier())
        loaded = Expr(loaded.kind, loaded.dtype, loaded.args, "volatile")
    tile = translator.assign(loaded, pointer.shape)
    return Value(pointer.type._replace(is_pointer=False), tile.value)


def _access(pointer: Value, value: Value, mask: Value | None) -> Expr:
    stored = _address(value) if value.type.is_pointer else value.expr
    return store(pointer.base, pointer.expr, stored, mask.expr if mask else TRUE)


@rule("tt.store")
def _store(
    translator: Translator, _: Operation, pointer: Value, value: Value, mask: Value | None = None
) -> None:
    translator.add(Store(pointer.shape, (_access(pointer, value, mask),)))


@rule("tt.atomic_rmw")
def _read_modify_write(
    translator: Translator,
    operation: Operation,
    pointer: Value,
    value: Value,
    mask: Value | None = None,
) -> Value:
    old, kind = translator.tile(value.expr.dtype, value.shape), _ATOMICS[operation.keyword]
    translator.add(Atomic(value.shape, kind, _access(pointer, value, mask), old))
    return value.holding(old.value)


@rule("tt.atomic_cas")
def _compare_and_swap(
    translator: Translator, _: Operation, pointer: Value, expected: Value, value: Value
) -> Value:
    old, access = translator.tile(value.expr.dtype, value.shape), _access(pointer, value, None)
    translator.add(Atomic(value.shape, "compare_exchange", access, old, expected.expr))
    return value.holding(old.value)


@rule("gpu.barrier", "ttg.barrier", "ttg.local_barrier")
def _barrier(translator: Translator, _: Operation) -> None:
    translator.add(Barrier())


@rule("tt.assert")
def _assert(translator: Translator, operation: Operation, condition: Value) -> None:
    code = Tile(f"assertion{len(translator.assertions)}", DataType.int32)
    line = translator.module.source_line(operation.location)
    translator.assertions[code.name] = f"{line}: assertion failed: {operation.strings[0]}"
    holds, shape = condition.expr, condition.shape
    for axis in axes_in(shape):
        (tile,) = translator.reduce(
            [holds], shape, axis.position, combiner_for("amin", holds.dtype)
        )
        holds, shape = tile.value, tile.shape
    with translator.when(~holds):
        translator.add(Store((), (store(buffer(ERRORS.name), NO_OFFSET, code.value),)))
        translator.add(Abort())


def _listed(values: tuple[Expr, ...]) -> list[str | Expr]:
    return ["(", *[part for value in values for part in (", ", value)][1:], ")"]


@rule("tt.print")
def _print(translator: Translator, operation: Operation, *values: Value) -> None:
    """Lines like a GPU's: the program, the position, the prefix and the value."""
    program, prefix = ["pid ", *_listed(tuple(x.value for x in PROGRAM_IDS))], operation.strings[0]
    if not values:
        translator.add(Print((), (*program, prefix)))
    signs = operation.integers("isSigned")
    for number, (value, is_signed) in enumerate(zip(values, signs, strict=True)):
        shown = _address(value) if value.type.is_pointer else widened(value.expr, value.type)
        shown = shown if is_signed or shown.dtype.is_float else zero_extended(shown, _INT64)
        operand = f"(operand {number}) " * (len(values) > 1)
        parts = (*program, " idx ", *_listed(coordinates(value.shape)), prefix + operand, shown)
        translator.add(Print(value.shape, parts, operation.attribute("hex") == "true"))
