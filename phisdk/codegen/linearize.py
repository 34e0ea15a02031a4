"""Giving each expression a name and a line: once, and outside the loops that do not change it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Set
from dataclasses import dataclass, replace
from itertools import count

from phisdk.codegen.lower.statements import LoadVector, Prefetch, StoreVector
from phisdk.ir.expr import Expr
from phisdk.ir.simplify import simplified
from phisdk.ir.statements import Block, For, If, Loop, Reduce, Scan, Statement, walk_statements
from phisdk.ir.tiles import MEMORY, Tile, sources


@dataclass(frozen=True, eq=False)
class Let(Statement):
    """From here on, the expression `node` is the constant `name`."""

    name: str
    node: Expr


def linearize(body: Block) -> Block:
    """Puts a `Let` before each statement for every node that it needs and that has none yet.

    Constants, coordinates and the scalars that nothing assigns are cheap enough to spell in place.
    """
    assigned = {
        target
        for statement in walk_statements(body)
        if not isinstance(statement, For)
        for target in statement.targets
    }
    return _Linearizer(assigned).block(body, set())


def _operands(statement: Statement) -> Iterable[Expr]:
    match statement:
        case LoadVector(_, cell) | StoreVector(cell):
            return cell.args
        case Prefetch(access):
            return access.args[:2]
        case Reduce() | Scan():
            return *statement.values, statement.mask
    return statement.expressions


class _Linearizer:
    def __init__(self, assigned: Set[Hashable]) -> None:
        self.assigned, self.serial = assigned, count()

    def _is_leaf(self, node: Expr) -> bool:
        if node.kind == "element":
            return node.value not in self.assigned and not node.args
        return node.kind in ("const", "axis", "buffer", "store")

    def block(self, block: Block, outside: Set[Expr]) -> Block:
        named = set(outside)
        result: Block = []
        for statement in block:
            result += self._define(_operands(statement), named)
            if isinstance(statement, (For, Loop)):
                result += self._loop(statement, named)
            else:
                result.append(statement.with_blocks(lambda inner: self.block(inner, named)))
            _forget(named, statement.writes)
        return result

    def _define(self, roots: Iterable[Expr], named: set[Expr]) -> Block:
        lets: Block = []
        pending = [(root, False) for root in reversed(list(roots))]
        while pending:
            node, is_ready = pending.pop()
            if node in named:
                continue
            if not is_ready:
                pending += [(node, True), *((arg, False) for arg in reversed(node.args))]
            elif not self._is_leaf(node):
                named.add(node)
                lets.append(Let(f"t{next(self.serial)}", node))
        return lets

    def _loop(self, loop: For | Loop, named: set[Expr]) -> Block:
        if isinstance(loop, For) and loop.simd:
            return self._simd_loop(loop, named)
        _forget(named, loop.writes)
        arrays = {x for x in loop.reads if isinstance(x, Tile) and x.size > 1}
        # The loop may never run, and then an address need not be valid.
        hoisted = self._define(_invariants(loop.body, loop.writes | arrays | {MEMORY}), named)
        return [*hoisted, replace(loop, body=self.block(loop.body, named))]

    def _simd_loop(self, loop: For, named: set[Expr]) -> Block:
        """Its iterations are independent, so loads that do not move can leave it too."""
        runs = simplified(loop.start < loop.stop)
        before = self._define([runs], named)
        inside, changing = set(named), loop.writes - {MEMORY}
        _forget(inside, changing)
        hoisted = self._define(_invariants(loop.body, changing), inside)
        return [*before, If(runs, [*hoisted, replace(loop, body=self.block(loop.body, inside))])]


def _forget(named: set[Expr], changed: Set[Hashable]) -> None:
    if changed:
        named -= {node for node in named if not changed.isdisjoint(sources(node))}


def _invariants(block: Block, changing: Set[Hashable]) -> list[Expr]:
    """The largest expressions that the block computes every time, and that depend on no change."""
    found: dict[Expr, None] = {}
    seen: set[Expr] = set()
    pending = list(_unconditional(block))[::-1]
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if node.kind != "store" and changing.isdisjoint(sources(node)):
            found[node] = None
        else:
            pending += reversed(node.args)
    return list(found)


def _unconditional(block: Block) -> Iterable[Expr]:
    for statement in block:
        yield from _operands(statement)
        if not isinstance(statement, If):
            for inner in statement.blocks:
                yield from _unconditional(inner)
