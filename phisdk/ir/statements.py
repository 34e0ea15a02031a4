"""A kernel is a list of statements on tiles, which each program of a grid runs.

A load that is the whole value of an `Assign` happens at that point. Any other load may be moved
or repeated, so the front end must know that nothing else changes its memory meanwhile. Where a
statement has a `mask`, the positions outside it take no part, and their results are undefined.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

from phisdk.core.dtype import DataType
from phisdk.core.shapes import Shape
from phisdk.ir.expr import Expr
from phisdk.ir.simplify import substitute
from phisdk.ir.tiles import MEMORY, TRUE, Axis, Tile, all_of, conjuncts, sources

PROGRAM_IDS = tuple(Tile(f"program{axis}", DataType.int32) for axis in range(3))
GRID_SIZES = tuple(Tile(f"grid{axis}", DataType.int32) for axis in range(3))


@dataclass(frozen=True, eq=False)
class Statement:
    block_names: ClassVar[tuple[str, ...]] = ()
    """The fields that hold nested statements."""

    @property
    def blocks(self) -> list[Block]:
        return [getattr(self, name) for name in self.block_names]

    @property
    def targets(self) -> tuple[Hashable, ...]:
        """What this statement itself writes: tiles, a loop's counter, or `MEMORY`."""
        return ()

    @cached_property
    def expressions(self) -> tuple[Expr, ...]:
        """Its own expressions, without those of nested statements."""
        return tuple(_expressions_in(tuple(self._fields().values())))

    @cached_property
    def reads(self) -> frozenset[Hashable]:
        nested = (inner.reads for block in self.blocks for inner in block)
        return frozenset().union(*map(sources, self.expressions), *nested)

    @cached_property
    def writes(self) -> frozenset[Hashable]:
        nested = (inner.writes for block in self.blocks for inner in block)
        return frozenset(self.targets).union(*nested)

    def with_expressions(self, expressions: Iterable[Expr]) -> Self:
        """This statement with others in the place of `self.expressions`."""
        expressions = tuple(expressions)
        if expressions == self.expressions:
            return self
        fresh = iter(expressions)
        return replace(self, **{name: _refilled(x, fresh) for name, x in self._fields().items()})

    def with_blocks(self, change: Callable[[Block], Block]) -> Self:
        changed: dict[str, Any] = {name: change(getattr(self, name)) for name in self.block_names}
        return replace(self, **changed) if changed else self

    def _fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


Block = list[Statement]


def _expressions_in(value: Any) -> Iterator[Expr]:
    if isinstance(value, Expr):
        yield value
    elif isinstance(value, tuple) and not isinstance(value, Tile):
        for item in value:
            yield from _expressions_in(item)


def _refilled(value: Any, fresh: Iterator[Expr]) -> Any:
    if isinstance(value, Expr):
        return next(fresh)
    if not isinstance(value, tuple) or isinstance(value, Tile):
        return value
    items = [_refilled(item, fresh) for item in value]
    return tuple(items) if type(value) is tuple else type(value)(*items)


class Combiner(NamedTuple):
    """An associative function of two lists of values, which `argument` nodes stand for."""

    results: tuple[Expr, ...]
    identities: tuple[Expr, ...] = ()
    """Needed wherever there is a mask."""
    name: str = ""
    """One of `REDUCTIONS`, if it is that."""

    @staticmethod
    def arguments(dtypes: Sequence[DataType]) -> list[Expr]:
        return [Expr("argument", dtype, (), i) for i, dtype in enumerate([*dtypes, *dtypes])]

    def __call__(self, earlier: Sequence[Expr], later: Sequence[Expr]) -> tuple[Expr, ...]:
        formal = self.arguments([result.dtype for result in self.results])
        return substitute(self.results, dict(zip(formal, [*earlier, *later], strict=True)))


@dataclass(frozen=True, eq=False)
class Assign(Statement):
    target: Tile
    value: Expr
    mask: Expr = TRUE

    @property
    def shape(self) -> Shape:
        return self.target.shape

    @property
    def targets(self) -> tuple[Hashable, ...]:
        return (self.target,)


@dataclass(frozen=True, eq=False)
class Store(Statement):
    """At each position, computes every one of the `store` nodes and then performs them."""

    shape: Shape
    stores: tuple[Expr, ...]

    @property
    def mask(self) -> Expr:
        """What the masks of all the stores share."""
        first, *others = (conjuncts(store.args[2]) for store in self.stores)
        return all_of(x for x in first if all(x in other for other in others))

    @property
    def targets(self) -> tuple[Hashable, ...]:
        return (MEMORY,)


@dataclass(frozen=True, eq=False)
class Atomic(Statement):
    """Combines the value of a `store` node with what memory holds. `result` gets the old value.

    `operation` is the kind of a binary `Expr`, "exchange", or "compare_exchange" with `expected`.
    """

    shape: Shape
    operation: str
    access: Expr
    result: Tile | None = None
    expected: Expr | None = None
    exclusive: bool = False
    """Whether no other thread has these addresses, so that plain accesses in order will do."""

    @property
    def targets(self) -> tuple[Hashable, ...]:
        return (MEMORY, self.result) if self.result else (MEMORY,)


@dataclass(frozen=True, eq=False)
class _AlongAxis(Statement):
    """The operands that a reduction and a scan have in common."""

    results: tuple[Tile, ...]
    shape: Shape
    axis: int
    values: tuple[Expr, ...]
    combiner: Combiner
    mask: Expr = TRUE

    @property
    def targets(self) -> tuple[Hashable, ...]:
        return self.results


@dataclass(frozen=True, eq=False)
class Reduce(_AlongAxis):
    """Combines `values` along an axis, in any order. The results have size 1 there."""


@dataclass(frozen=True, eq=False)
class Scan(_AlongAxis):
    """Each result combines `values` up to its own position along an axis."""

    reverse: bool = False


@dataclass(frozen=True, eq=False)
class Dot(Statement):
    """`initial` plus the sum of `left * right` along one more axis, which follows the result's.

    `left` is the same in each column of the result, and `right` in each row. Each condition of
    the mask is an upper bound along one axis.
    """

    result: Tile
    depth: int
    left: Expr
    right: Expr
    initial: Expr
    mask: Expr = TRUE

    @property
    def shape(self) -> Shape:
        return (*self.result.shape, self.depth)

    @property
    def depth_axis(self) -> Axis:
        return Axis(len(self.result.shape), self.depth)

    @property
    def targets(self) -> tuple[Hashable, ...]:
        return (self.result,)


@dataclass(frozen=True, eq=False)
class For(Statement):
    """`for counter in range(start, stop, step)`, with a positive step."""

    counter: Tile | Axis
    start: Expr
    stop: Expr
    step: Expr
    body: Block
    simd: bool = False
    """Whether the iterations are independent, so that they may run as the lanes of a vector."""

    block_names = ("body",)

    @property
    def targets(self) -> tuple[Hashable, ...]:
        return (self.counter,)


@dataclass(frozen=True, eq=False)
class Loop(Statement):
    """Repeats until a `Break`."""

    body: Block

    block_names = ("body",)


@dataclass(frozen=True, eq=False)
class If(Statement):
    condition: Expr
    then: Block
    otherwise: Block = field(default_factory=list)

    block_names = ("then", "otherwise")


class Break(Statement):
    """Leaves the innermost `Loop`."""


class Abort(Statement):
    """Ends a program that has reported an error. Other programs may be skipped too."""


class Barrier(Statement):
    """The program's accesses to memory before this point finish before any after it starts."""

    @property
    def targets(self) -> tuple[Hashable, ...]:
        return (MEMORY,)


@dataclass(frozen=True, eq=False)
class Print(Statement):
    """Prints a line of texts and values for each position."""

    shape: Shape
    parts: tuple[str | Expr, ...]
    hexadecimal: bool = False


class Buffer(NamedTuple):
    name: str
    dtype: DataType


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    buffers: tuple[Buffer, ...]
    scalars: tuple[Tile, ...]
    body: Block
    may_alias: bool = False
    """Whether a store to one buffer can change what the program loads from another."""
    fuses_multiply_add: bool = False
    is_tiny: bool = False
    """Whether it does so little that the time to compile it matters more than its speed."""


def walk_statements(block: Iterable[Statement]) -> Iterator[Statement]:
    for statement in block:
        yield statement
        for inner in statement.blocks:
            yield from walk_statements(inner)


def map_expressions(block: Block, change: Callable[[Sequence[Expr]], Iterable[Expr]]) -> Block:
    """Pass the expressions of each statement, nested ones too, through `change`."""
    return [
        statement.with_expressions(change(statement.expressions)).with_blocks(
            lambda inner: map_expressions(inner, change)
        )
        for statement in block
    ]
