"""What a generated kernel computes, before a schedule says how."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from phisdk.core.dtype import DataType
from phisdk.ops.scalar import REDUCTIONS, Expr, walk

Step = int | str
"""A stride in elements: 0, 1, or the name of a run-time integer."""
SCANS = {"cumsum": "sum", "cumprod": "prod"}
"""Each scan, and the reduction whose running value it is."""


class Operand(NamedTuple):
    """A tensor. Without a dtype it is a counter: no memory, and its offset is its value."""

    name: str
    slot: int
    """Its position in `launch(*outputs, *flat_inputs)`."""
    dtype: DataType | None
    outer: tuple[Step, ...]
    inner: tuple[Step, ...]

    @property
    def varies(self) -> bool:
        """Whether it differs along a row."""
        return any(self.inner)

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.outer + self.inner


class Number(NamedTuple):
    """A Python number among the launch's arguments, which the kernel takes as `dtype`."""

    name: str
    slot: int
    dtype: DataType


class Store(NamedTuple):
    """`operand[position + offset] = value` where `mask` holds; `+=` with `accumulate`."""

    operand: Operand
    value: Expr
    offset: Expr | None = None
    mask: Expr | None = None
    accumulate: bool = False

    @property
    def roots(self) -> list[Expr]:
        return [root for root in (self.value, self.offset, self.mask) if root is not None]


class Fault(NamedTuple):
    """Wherever `condition` holds, store the run-time integer `code` in the late-error word."""

    condition: Expr
    code: str


@dataclass(frozen=True)
class Loops:
    """Independent rows (`outer` sizes) of elements (`inner` sizes), outermost first.

    Every size is the name of a run-time integer, so calls of other shapes have equal `Loops`: key
    compiled code on it. `inner` is empty for pointwise work, and `outer` never is.

    Besides those of `Expr`, nodes have these kinds. Every `value` is a name.

    | `kind` | Meaning |
    |---|---|
    | `input` | this position's element of the operand `value` |
    | `fetch` | its element `args[0]` places further on; 0 where an `args[1]` is false |
    | `index` | the counter `value` |
    | `size` | the run-time integer `value` |
    | `number` | the `Number` called `value` |
    | `cumsum`, `cumprod` | of `args[0]` along the one inner dimension |
    """

    outer: tuple[str, ...]
    inner: tuple[str, ...]
    operands: tuple[Operand, ...]
    numbers: tuple[Number, ...]
    integers: tuple[str, ...]
    """The names of all run-time integers."""
    stores: tuple[Store, ...]
    faults: tuple[Fault, ...]
    wide: bool
    """Whether positions and offsets need 64 bits."""

    @cached_property
    def nodes(self) -> list[Expr]:
        """Every node once, each after its arguments."""
        roots = [root for store in self.stores for root in store.roots]
        return walk([*roots, *(fault.condition for fault in self.faults)])

    @cached_property
    def by_name(self) -> dict[str, Operand]:
        return {operand.name: operand for operand in self.operands}

    @cached_property
    def varying(self) -> frozenset[Expr]:
        """The nodes that differ along a row. The others are computed once for each row."""
        found: set[Expr] = set()
        for node in self.nodes:
            moves = node.kind in ("input", "index", "fetch") and self.by_name[node.value].varies
            if (
                moves
                or node.kind in SCANS
                or (node.kind not in REDUCTIONS and not found.isdisjoint(node.args))
            ):
                found.add(node)
        return frozenset(found)

    @cached_property
    def stages(self) -> list[list[Expr]]:
        """The reductions of each pass over a row. A pass needs only results of earlier ones."""
        depth: dict[Expr, int] = {}
        stages: dict[int, list[Expr]] = {}
        for node in self.nodes:
            depth[node] = max((depth[arg] for arg in node.args), default=0)
            if node.kind in REDUCTIONS:
                stages.setdefault(depth[node], []).append(node)
                depth[node] += 1
        return [stages[level] for level in sorted(stages)]

    @cached_property
    def scans(self) -> list[Expr]:
        return [node for node in self.nodes if node.kind in SCANS]

    @property
    def sizes(self) -> tuple[str, ...]:
        """Of all dimensions. Schedules name a dimension by its position here."""
        return self.outer + self.inner

    def dims_of(self, root: Expr) -> set[int]:
        """The dimensions along which a value without reductions changes."""
        reads = (x for x in walk([root]) if x.kind in ("input", "index", "fetch"))
        return {dim for x in reads for dim, step in enumerate(self.by_name[x.value].steps) if step}


@dataclass(frozen=True)
class Lowered:
    """`loops`, and its run-time integers for one signature."""

    loops: Loops
    values: dict[str, int]

    @property
    def rows(self) -> int:
        return math.prod(self.values[name] for name in self.loops.outer)

    @property
    def length(self) -> int:
        """Elements in a row; 1 for pointwise work."""
        return math.prod(self.values[name] for name in self.loops.inner)

    @property
    def sizes(self) -> list[int]:
        return [self.values[name] for name in self.loops.sizes]
