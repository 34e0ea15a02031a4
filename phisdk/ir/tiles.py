"""The expressions that a kernel adds to scalar arithmetic: tiles, their axes, and memory.

A statement works at every position of a fixed shape. Its expressions say what happens at one
position, so a broadcast, a transposition or a reshape is only another way to write coordinates.

| `Expr.kind` | Meaning |
|---|---|
| `axis` | this position's coordinate along the `Axis` in `value` |
| `element` | the `Tile` in `value`, at the coordinates in `args` |
| `buffer` | the address of the kernel's buffer named `value` |
| `load` | memory at `base + offset` elements where `mask` holds, else `other`: the four `args` |
| `store` | the same with a value in place of `other`; only a `Store` or `Atomic` holds one |
| `argument` | argument number `value` of a `Combiner` |
| `bitcast` | the bits of `args[0]` as `dtype` |
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from phisdk.core.dtype import DataType
from phisdk.core.shapes import Shape
from phisdk.ir.expr import Expr

MEMORY = "memory"
"""Stands for all of a device's memory among the things that a statement reads or writes."""
ACCESSES = ("load", "store")
EXACT = "exact"
"""As the `value` of an integer `add` or `mul`: the result is known not to overflow."""


class Axis(NamedTuple):
    position: int
    size: int

    @property
    def coordinate(self) -> Expr:
        if self.size == 1:
            return literal(0, DataType.int32)
        return Expr("axis", DataType.int32, (), self)


class Tile(NamedTuple):
    """A variable that one program holds. With the shape () it is a scalar."""

    name: str
    dtype: DataType
    shape: Shape = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def value(self) -> Expr:
        """The element at this position, broadcast along the tile's axes of size 1."""
        return self.at(coordinates(self.shape))

    def at(self, where: Iterable[Expr]) -> Expr:
        return Expr("element", self.dtype, tuple(where), self)


def axes_in(shape: Shape) -> list[Axis]:
    """The axes along which there is more than one position."""
    return [Axis(position, size) for position, size in enumerate(shape) if size > 1]


def coordinates(shape: Shape) -> tuple[Expr, ...]:
    return tuple(Axis(position, size).coordinate for position, size in enumerate(shape))


def shape_of(axes: Iterable[Axis], rank: int) -> Shape:
    sizes = dict(axes)
    return tuple(sizes.get(position, 1) for position in range(rank))


def literal(value: Any, dtype: DataType) -> Expr:
    if dtype.compute is not dtype:
        return literal(value, dtype.compute).to(dtype)
    if dtype.is_integer:
        modulus = 1 << 8 * dtype.itemsize
        lowest = 0 if dtype is DataType.uint8 else -modulus // 2
        return Expr("const", dtype, (), (int(value) - lowest) % modulus + lowest)
    return Expr("const", dtype, (), float(value) if dtype.is_float else bool(value))


TRUE, FALSE = literal(True, DataType.bool), literal(False, DataType.bool)


def buffer(name: str) -> Expr:
    return Expr("buffer", DataType.int64, (), name)


def load(
    base: Expr, offset: Expr, dtype: DataType, mask: Expr = TRUE, other: Expr | None = None
) -> Expr:
    return Expr("load", dtype, (base, offset, mask, literal(0, dtype) if other is None else other))


def store(base: Expr, offset: Expr, value: Expr, mask: Expr = TRUE) -> Expr:
    return Expr("store", value.dtype, (base, offset, mask, value))


def bitcast(x: Expr, dtype: DataType) -> Expr:
    return x if x.dtype is dtype else Expr("bitcast", dtype, (x,))


def select(condition: Expr, chosen: Expr, other: Expr) -> Expr:
    """`where` without promotion, so that a narrow float keeps its bits."""
    return Expr("where", chosen.dtype, (condition, chosen, other))


def exact_sum(x: Expr, y: Expr) -> Expr:
    """For coordinates. C compilers vectorize only the index arithmetic that cannot wrap."""
    return Expr("add", x.dtype, (x, y), EXACT)


def flat_index(where: Sequence[Expr], shape: Shape) -> Expr:
    """The row-major position of the coordinates `where` in a tile."""
    index = literal(0, DataType.int32)
    for coordinate, size in zip(where, shape, strict=True):
        scaled = Expr("mul", DataType.int32, (index, literal(size, DataType.int32)), EXACT)
        index = exact_sum(scaled, coordinate)
    return index


def all_of(conditions: Iterable[Expr]) -> Expr:
    wanted = [condition for condition in dict.fromkeys(conditions) if condition is not TRUE]
    return reduce(Expr.__and__, wanted) if wanted else TRUE


def conjuncts(mask: Expr) -> list[Expr]:
    """The conditions that must all hold for `mask` to hold."""
    if mask.kind == "bitwise_and":
        return list(dict.fromkeys(part for arg in mask.args for part in conjuncts(arg)))
    return [] if mask is TRUE else [mask]


_SOURCES: WeakKeyDictionary[Expr, frozenset[Hashable]] = WeakKeyDictionary()


def sources(root: Expr) -> frozenset[Hashable]:
    """What a value depends on: each `Axis` and `Tile` that it reads, and perhaps `MEMORY`."""
    if (found := _SOURCES.get(root)) is not None:
        return found
    pending = [root]
    while pending:
        node = pending[-1]
        if unknown := [arg for arg in node.args if arg not in _SOURCES]:
            pending += unknown
            continue
        own = [node.value] if node.kind in ("axis", "element") else [MEMORY] * (node.kind == "load")
        _SOURCES[pending.pop()] = frozenset(own).union(*(_SOURCES[arg] for arg in node.args))
    return _SOURCES[root]


def axes_of(*roots: Expr) -> list[Axis]:
    """The axes along which the values vary, outermost first."""
    return sorted({x for root in roots for x in sources(root) if isinstance(x, Axis)})
