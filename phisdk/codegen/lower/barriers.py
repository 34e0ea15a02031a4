"""A barrier wherever one thread of a group could see another's accesses out of order."""

from __future__ import annotations

from collections.abc import Hashable, Set
from functools import partial
from typing import NamedTuple

from phisdk.codegen.lower.statements import Together
from phisdk.ir.statements import Barrier, Block, For, Loop, Statement
from phisdk.ir.tiles import MEMORY, Tile


class _Accesses(NamedTuple):
    reads: frozenset[Hashable] = frozenset()
    writes: frozenset[Hashable] = frozenset()

    def conflicts(self, later: _Accesses) -> bool:
        return bool(self.writes & (later.reads | later.writes) or self.reads & later.writes)

    def plus(self, other: _Accesses) -> _Accesses:
        return _Accesses(self.reads | other.reads, self.writes | other.writes)


def insert_barriers(body: Block, shared: Set[Tile]) -> Block:
    return _fenced(body, frozenset({*shared, MEMORY}), None)


def _accesses(statement: Statement, shared: frozenset[Hashable]) -> _Accesses:
    return _Accesses(statement.reads & shared, statement.writes & shared)


def _fenced(block: Block, shared: frozenset[Hashable], loop: Statement | None) -> Block:
    """`loop` is the statement that repeats the block, if one does."""
    result: Block = []
    pending = _Accesses()
    for statement in block:
        own = _accesses(statement, shared)
        if isinstance(statement, Barrier) or pending.conflicts(own):
            result.append(Barrier())
            pending = _Accesses()
        if isinstance(statement, Barrier):
            continue
        if isinstance(statement, Together):
            result += statement.body
        else:
            repeats = statement if isinstance(statement, (For, Loop)) else None
            fence = partial(_fenced, shared=shared, loop=repeats)
            result.append(statement.with_blocks(fence))
        # A counted loop that ends each turn with a barrier leaves nothing pending.
        is_fenced = isinstance(statement, For) and isinstance(result[-1].blocks[0][-1], Barrier)
        pending = pending if is_fenced else pending.plus(own)
    if loop and pending.conflicts(_accesses(loop, shared)):
        result.append(Barrier())
    return result
