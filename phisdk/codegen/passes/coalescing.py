"""Updating a loop's accumulator in place, instead of making a new tile and copying it back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from phisdk.ir.expr import Expr, rewrite, walk
from phisdk.ir.statements import Assign, Block, Dot, Statement, map_expressions
from phisdk.ir.tiles import Tile, sources


def coalesce(block: Block) -> Block:
    block = [statement.with_blocks(coalesce) for statement in block]
    for at in reversed(range(len(block))):
        copy = block[at]
        if not isinstance(copy, Assign) or copy.value.kind != "element" or not copy.shape:
            continue
        source, target = copy.value.value, copy.target
        writers = [i for i, statement in enumerate(block) if source in statement.writes]
        if source.shape != target.shape or copy.value is not source.value or len(writers) != 1:
            continue
        made = writers[0]
        between, after = block[made + 1 : at], block[at + 1 :]
        if (
            made < at
            and _can_write_over(block[made], target)
            and not any(target in x.reads or target in x.writes for x in between)
            and not any(source in x.reads for x in (*block[:made], *after))
        ):
            field = "result" if isinstance(block[made], Dot) else "target"
            in_place = replace(block[made], **{field: target})
            block[made : at + 1] = [in_place, *_renamed(between, source, target)]
    return block


def _can_write_over(definition: Statement, target: Tile) -> bool:
    """Whether the statement reads `target` only at the position that it is about to write."""
    if isinstance(definition, Dot):
        if target in sources(definition.left) | sources(definition.right):
            return False
    elif not isinstance(definition, Assign):
        return False
    reads = (x for x in walk(definition.expressions) if x.kind == "element" and x.value == target)
    return all(read is target.value for read in reads)


def _renamed(block: Block, old: Tile, new: Tile) -> Block:
    def rename(node: Expr) -> Expr:
        return new.at(node.args) if node.kind == "element" and node.value == old else node

    def change(roots: Sequence[Expr]) -> tuple[Expr, ...]:
        return rewrite(roots, rename)

    return map_expressions(block, change)
