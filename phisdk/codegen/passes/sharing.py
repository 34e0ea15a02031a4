"""Keeping in a tile each costly value that would otherwise be computed more than once.

That happens to a value that several statements use, that is broadcast, or that a loop does not
change.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from phisdk.ir.affine import contiguous_axis
from phisdk.ir.builder import Builder
from phisdk.ir.cost import COSTLY, own_cost
from phisdk.ir.expr import Expr, walk
from phisdk.ir.simplify import substitute
from phisdk.ir.statements import Assign, Block, For, Loop, Statement, map_expressions
from phisdk.ir.tiles import (
    ACCESSES,
    MEMORY,
    TRUE,
    Axis,
    all_of,
    axes_in,
    axes_of,
    conjuncts,
    shape_of,
    sources,
)

LARGEST_TILE = 1 << 16

Path = tuple[Statement, ...]
"""A statement, after those that hold it, outermost first."""


class _Use(NamedTuple):
    """How often a value is needed. A value is kept unless a reader has the same `_Use`."""

    users: tuple[Path, ...]
    axes: tuple[Axis, ...]
    before: Statement
    """The earliest statement before which it could be computed."""


def share(body: Block) -> Block:
    users: defaultdict[Expr, list[Path]] = defaultdict(list)
    for path in _paths(body, ()):
        for node in walk(path[-1].expressions):
            if axes_of(node):
                users[node].append(path)
    if not any(own_cost(node) for node in users):
        return body
    uses = {
        node: _Use(tuple(paths), tuple(axes_of(node)), _placement(node, paths))
        for node, paths in users.items()
    }
    builder = Builder("kept")
    kept: dict[Expr, Expr] = {}
    definitions: defaultdict[Statement, Block] = defaultdict(list)
    for node in _worth_keeping(uses):
        use = uses[node]
        tile = builder.tile(node.dtype, shape_of(use.axes, use.axes[-1].position + 1))
        (value,) = substitute([node], kept)
        definitions[use.before].append(Assign(tile, value, _common_mask(use)))
        kept[node] = tile.value
    return _rewritten(body, definitions, kept) if kept else body


def _paths(block: Block, outside: Path) -> Iterator[Path]:
    for statement in block:
        yield (*outside, statement)
        for inner in statement.blocks:
            yield from _paths(inner, (*outside, statement))


def _placement(node: Expr, paths: Sequence[Path]) -> Statement:
    first, last = paths[0], paths[-1]
    level = 0
    while level < min(len(first), len(last)) - 1 and _same_block(first, last, level):
        level += 1
    if MEMORY not in sources(node):
        for outer in first[:level]:
            if isinstance(outer, (For, Loop)) and outer.writes.isdisjoint(sources(node)):
                return outer
    return first[level]


def _same_block(first: Path, last: Path, level: int) -> bool:
    """Whether both go on into one block of the statement at `level`."""
    inner = first[level + 1], last[level + 1]
    return any(inner[0] in block and inner[1] in block for block in first[level].blocks)


def _worth_keeping(uses: dict[Expr, _Use]) -> Iterator[Expr]:
    """The nodes to keep, each after its arguments."""
    absorbed = {arg for node, use in uses.items() for arg in node.args if uses.get(arg) == use}
    addressing = _contiguous_addressing(uses)
    costs: defaultdict[Expr, int] = defaultdict(int)
    for node, use in uses.items():
        costs[node] = own_cost(node) + sum(costs[arg] for arg in set(node.args))
        fits = math.prod(axis.size for axis in use.axes) <= LARGEST_TILE
        wanted = costs[node] >= COSTLY and fits and node.kind != "store" and _is_repeated(use)
        if wanted and node not in absorbed and node not in addressing:
            costs[node] = 0
            yield node


def _is_repeated(use: _Use) -> bool:
    user = use.users[0][-1]
    is_broadcast = len(axes_in(getattr(user, "shape", ()))) > len(use.axes)
    return len(use.users) > 1 or is_broadcast or use.before is not user


def _contiguous_addressing(uses: dict[Expr, _Use]) -> set[Expr]:
    """Read from a tile, these would hide that an access is contiguous."""
    found: set[Expr] = set()
    for node in uses:
        if node.kind in ACCESSES and (axis := contiguous_axis(node)):
            found.update(x for x in walk([node.args[1]]) if axis in sources(x))
            for condition in conjuncts(node.args[2]):
                if axis in sources(condition) and not condition.args[0].dtype.is_float:
                    found.add(condition)
            found.update(x for x in walk([node.args[2]]) if x.kind == "bitwise_and")
    return found


def _common_mask(use: _Use) -> Expr:
    """The conditions outside which no user needs the value."""
    masks = [conjuncts(getattr(path[-1], "mask", TRUE)) for path in use.users]
    return all_of(
        condition
        for condition in masks[0]
        if all(condition in other for other in masks)
        and set(axes_of(condition)) <= set(use.axes)
        and (use.before.writes | {MEMORY}).isdisjoint(sources(condition))
    )


def _rewritten(block: Block, definitions: dict[Statement, Block], kept: dict[Expr, Expr]) -> Block:
    result: Block = []
    for statement in block:
        result += definitions.get(statement, [])
        if statement.blocks:
            result.append(statement.with_blocks(lambda x: _rewritten(x, definitions, kept)))
        else:
            result += map_expressions([statement], lambda roots: substitute(roots, kept))
    return result
