"""Dropping the tiles that only hold a load or a copy, where their readers can go to the source."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial

from phisdk.ir.affine import contiguous_axis
from phisdk.ir.expr import Expr, rewrite, walk
from phisdk.ir.simplify import substitute
from phisdk.ir.statements import (
    Assign,
    Atomic,
    Barrier,
    Block,
    Dot,
    Reduce,
    Scan,
    Statement,
    Store,
    map_expressions,
    walk_statements,
)
from phisdk.ir.tiles import MEMORY, Tile, coordinates, sources


def forward(body: Block, may_alias: bool, rereads: bool) -> Block:
    """`rereads` says that loading again from a cache is as cheap as reading a tile."""
    definitions = Counter(x for statement in walk_statements(body) for x in statement.targets)
    return _Forwarder(definitions, may_alias, rereads).block(body)


class _Forwarder:
    def __init__(self, definitions: Counter[Hashable], may_alias: bool, rereads: bool) -> None:
        self.definitions, self.may_alias, self.rereads = definitions, may_alias, rereads

    def block(self, block: Block) -> Block:
        block = [statement.with_blocks(self.block) for statement in block]
        # Backwards, so that a load is in its final place before the loads of its indices move.
        for at in reversed(range(len(block))):
            statement = block[at]
            if not isinstance(statement, Assign) or self.definitions[statement.target] > 1:
                continue
            tile = statement.target
            readers = [i for i in range(at + 1, len(block)) if tile in block[i].reads]
            if readers and self._can_forward(statement, block[at + 1 : readers[-1] + 1]):
                inline = partial(_inlined, statement)
                for i in readers:
                    (block[i],) = map_expressions([block[i]], inline)
                del block[at]
        return block

    def _can_forward(self, definition: Assign, span: Block) -> bool:
        """`span` runs from after the definition to its last reader."""
        value = definition.value
        if value.kind not in ("load", "element"):
            return False
        if any(not x.writes.isdisjoint(sources(value) - {MEMORY}) for x in span):
            return False
        if MEMORY not in sources(value):
            return value is value.value.value
        loads = [node for node in walk([value]) if node.kind == "load"]
        if definition.target.size == 1 or any(self._may_overwrite(x, loads) for x in span):
            return False
        readers = [statement for statement in span if definition.target in statement.reads]
        if len(readers) > 1 and not (self.rereads and contiguous_axis(value)):
            return False
        return all(_reads_once(statement, definition.target) for statement in readers)

    def _may_overwrite(self, statement: Statement, loads: Sequence[Expr]) -> bool:
        for inner in walk_statements([statement]):
            if isinstance(inner, (Atomic, Barrier)):
                return True
            for store in inner.stores if isinstance(inner, Store) else ():
                if any(not self._are_apart(store.args[0], load.args[0]) for load in loads):
                    return True
        return False

    def _are_apart(self, first: Expr, second: Expr) -> bool:
        return not self.may_alias and first.kind == second.kind == "buffer" and first is not second


def _reads_once(statement: Statement, tile: Tile) -> bool:
    """Whether the statement reads each element of `tile` once, in a regular order."""
    if not isinstance(statement, (Assign, Store, Reduce, Scan, Dot)):
        return False
    reads = [x for x in walk(statement.expressions) if x.kind == "element" and x.value == tile]
    is_regular = all(arg.kind in ("axis", "const") for read in reads for arg in read.args)
    # A dot copies each operand once before it multiplies.
    is_whole = isinstance(statement, Dot) or math.prod(statement.shape) == tile.size
    return is_regular and is_whole and len(reads) == 1


def _inlined(definition: Assign, roots: Sequence[Expr]) -> tuple[Expr, ...]:
    tile = definition.target

    def change(node: Expr) -> Expr:
        if node.kind != "element" or node.value != tile:
            return node
        pairs = zip(coordinates(tile.shape), node.args, strict=True)
        return substitute([definition.value], {x: y for x, y in pairs if x.kind == "axis"})[0]

    return rewrite(roots, change)
