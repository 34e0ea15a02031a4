"""What a generated kernel does, apart from the language that it is printed in."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from phisdk.core.dtype import DataType
from phisdk.ops.scalar import REDUCTIONS, Expr, walk

Step = int | str
"""A stride in elements: 0, 1, or the name of a run-time integer."""
_COSTLY = frozenset(["exp", "expm1", "log", "log1p", "pow", "sin", "cos", "tanh", "erf"])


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
    | `fetch` | its element `args[0]` places further on, which is always in bounds |
    | `index` | the counter `value` |
    | `size` | the run-time integer `value` |
    | `number` | the `Number` called `value` |
    | `cumsum`, `cumprod`, `argsort` | of `args[0]` along the one inner dimension |

    An `argsort` node's `value` says whether it descends.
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
            if moves or (node.kind not in REDUCTIONS and not found.isdisjoint(node.args)):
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
    def worth_keeping(self) -> list[list[Expr]]:
        """For each pass, the costly values along the row that a later pass would compute again."""
        passes = [[node.args[0] for node in stage] for stage in self.stages]
        passes.append([root for store in self.stores for root in store.roots])
        seen: set[Expr] = set()
        costly: set[Expr] = set()
        found = []
        for position, roots in enumerate(passes[:-1]):
            fresh = [node for node in walk(roots) if node in self.varying and node not in seen]
            seen.update(fresh)
            costly.clear()
            for node in fresh:
                if node.kind in _COSTLY or not costly.isdisjoint(node.args):
                    costly.add(node)
            later = {root for roots in passes[position + 1 :] for root in roots}
            for node in reversed(self.nodes):
                if node in later and node not in seen and node.kind not in REDUCTIONS:
                    later.update(node.args)
            found.append([node for node in fresh if node in costly and node in later])
        return found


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
