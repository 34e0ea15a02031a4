"""Where each tile lives. Tiles that are never needed at the same time share their memory."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Set
from dataclasses import replace
from typing import NamedTuple

from phisdk.codegen.lower import statements
from phisdk.codegen.lower.statements import Together
from phisdk.ir.expr import Expr, rewrite
from phisdk.ir.statements import Block, Statement
from phisdk.ir.tiles import Tile

ALIGNMENT = 64


class Storage(NamedTuple):
    private: list[Tile]
    shared: list[Tile]
    workspace: dict[Tile, int]
    """The byte offset of each tile that fits neither, in a buffer that each work item is given."""
    workspace_bytes: int


def _nbytes(tile: Tile) -> int:
    return -(-tile.size * tile.dtype.itemsize // ALIGNMENT) * ALIGNMENT


def allocate(
    body: Block, budget: int, per_thread: Set[Tile] | None = None
) -> tuple[Block, Storage]:
    """With `per_thread`, a group runs the code: those tiles are private and the rest shared."""
    slots: dict[Tile, Tile] = {}
    _assign_slots(body, slots, {}, per_thread or set())
    storage, offset = Storage([], [], {}, 0), 0
    for slot in sorted(set(slots.values()), key=lambda tile: (_nbytes(tile), tile.name)):
        if per_thread is not None and slot in per_thread:
            storage.private.append(slot)
        elif _nbytes(slot) <= budget:
            budget -= _nbytes(slot)
            (storage.private if per_thread is None else storage.shared).append(slot)
        else:
            storage.workspace[slot] = offset
            offset += _nbytes(slot)
    return _renamed(body, slots), storage._replace(workspace_bytes=offset)


def _arrays(statement: Statement) -> Iterator[Tile]:
    touched = (x for x in statement.reads | statement.writes if isinstance(x, Tile) and x.size > 1)
    yield from sorted(touched, key=lambda tile: tile.name)


def _assign_slots(
    block: Block, slots: dict[Tile, Tile], free: dict[Hashable, list[Tile]], per_thread: Set[Tile]
) -> None:
    """A tile lives from the first to the last statement that touches it, in the block that holds
    them all."""
    touching: dict[Tile, list[int]] = {}
    for at, statement in enumerate(block):
        for tile in _arrays(statement):
            if tile not in slots:
                touching.setdefault(tile, []).append(at)

    def kind(tile: Tile) -> Hashable:
        return tile.dtype, tile.size, tile in per_thread

    def is_local(tile: Tile) -> bool:
        """Whether a single nested block holds every use."""
        statement = block[touching[tile][0]]
        if len(touching[tile]) > 1 or isinstance(statement, Together):
            return False
        inside = [any(tile in _arrays(x) for x in inner) for inner in statement.blocks]
        return sum(inside) == 1

    own = [tile for tile in touching if not is_local(tile)]
    for at, statement in enumerate(block):
        for tile in own:
            if touching[tile][0] == at:
                spare = free.get(kind(tile))
                slots[tile] = spare.pop() if spare else tile
        for inner in statement.blocks:
            _assign_slots(inner, slots, free, per_thread)
        for tile in own:
            if touching[tile][-1] == at:
                free.setdefault(kind(tile), []).append(slots[tile])


def _renamed(block: Block, slots: dict[Tile, Tile]) -> Block:
    def change(node: Expr) -> Expr:
        is_array = node.kind == "element" and node.value in slots
        return slots[node.value].at(node.args) if is_array else node

    result = []
    for statement in block:
        statement = statement.with_expressions(rewrite(statement.expressions, change))
        if isinstance(statement, statements.Set):
            statement = replace(statement, tiles=tuple(slots.get(x, x) for x in statement.tiles))
        result.append(statement.with_blocks(lambda inner: _renamed(inner, slots)))
    return result
