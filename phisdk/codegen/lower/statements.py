"""The statements that only lowered code has. An index into a tile is its row-major position."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from phisdk.core.dtype import DataType
from phisdk.ir.expr import Expr
from phisdk.ir.statements import Block, Statement
from phisdk.ir.tiles import MEMORY, Tile, coordinates, flat_index

LANE = Tile("lane", DataType.int32)
"""The thread's number within its work item."""
ITEM = Tile("item", DataType.int64)


class Features(NamedTuple):
    """What the device's language can spell."""

    vectors: bool
    shuffles: bool
    prefetches: bool


class Vector(NamedTuple):
    """A vector register."""

    name: str
    dtype: DataType
    lanes: int


@dataclass(frozen=True, eq=False)
class Set(Statement):
    """Computes every value, and then writes each to one element of its tile."""

    tiles: tuple[Tile, ...]
    indices: tuple[Expr, ...]
    values: tuple[Expr, ...]

    @classmethod
    def of(cls, cells: Sequence[Expr], values: Sequence[Expr]) -> Set:
        """`cells` are `element` nodes."""
        tiles = tuple(cell.value for cell in cells)
        indices = tuple(flat_index(cell.args, cell.value.shape) for cell in cells)
        return cls(tiles, indices, tuple(values))

    @classmethod
    def here(cls, tile: Tile, value: Expr) -> Set:
        return cls((tile,), (flat_index(coordinates(tile.shape), tile.shape),), (value,))

    @property
    def targets(self) -> tuple[Hashable, ...]:
        return self.tiles


@dataclass(frozen=True, eq=False)
class CompareAndSwap(Statement):
    """Performs a `store` node if memory holds `expected`. `seen` gets what it held."""

    seen: Tile
    access: Expr
    expected: Expr

    @property
    def targets(self) -> tuple[Hashable, ...]:
        return (self.seen, MEMORY)


@dataclass(frozen=True, eq=False)
class Together(Statement):
    """A step that the threads of a work item take without waiting for each other."""

    body: Block

    block_names = ("body",)


@dataclass(frozen=True, eq=False)
class ZeroVector(Statement):
    target: Vector


@dataclass(frozen=True, eq=False)
class LoadVector(Statement):
    """`cell` is the first element, and lies at a multiple of the vector's length."""

    target: Vector
    cell: Expr


@dataclass(frozen=True, eq=False)
class StoreVector(Statement):
    cell: Expr
    source: Vector
    accumulates: bool = False

    @property
    def targets(self) -> tuple[Hashable, ...]:
        return (self.cell.value,)


@dataclass(frozen=True, eq=False)
class MultiplyAdd(Statement):
    """`target += factor * source`."""

    target: Vector
    factor: Expr
    source: Vector


@dataclass(frozen=True, eq=False)
class Shuffle(Statement):
    """`target` takes the given lanes of `first` and `second`, which count as one long vector."""

    target: Vector
    first: Vector
    second: Vector
    lanes: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Prefetch(Statement):
    """Asks for the cache line of a `load` node, whose address need not be valid."""

    access: Expr
