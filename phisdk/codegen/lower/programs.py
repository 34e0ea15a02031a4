"""Which programs of the grid a work item runs."""

from __future__ import annotations

from phisdk.codegen.lower.statements import ITEM, Set
from phisdk.core.dtype import DataType
from phisdk.ir.builder import Builder
from phisdk.ir.expr import Expr
from phisdk.ir.functions import fmod, minimum, trunc_divide
from phisdk.ir.statements import GRID_SIZES, PROGRAM_IDS, Barrier, Block, walk_statements
from phisdk.ir.tiles import Tile

PROGRAMS = Tile("programs", DataType.int64)
BATCH = Tile("batch", DataType.int64)
"""How many consecutive programs each work item runs."""
LAUNCH_SCALARS = (*GRID_SIZES, PROGRAMS, BATCH)


def over_programs(body: Block, in_batches: bool) -> Block:
    builder = Builder("g")
    if not in_batches:
        return [_identify(ITEM.value, body), *body]
    first = ITEM.value * BATCH.value
    with builder.loop(first, minimum(first + BATCH.value, PROGRAMS.value)) as program:
        builder.block += [_identify(program, body), *body]
        if any(isinstance(statement, Barrier) for statement in walk_statements(body)):
            builder.add(Barrier())
    return builder.block


def _identify(program: Expr, body: Block) -> Set:
    across, down, _ = (size.value.to(DataType.int64) for size in GRID_SIZES)
    if all(statement.reads.isdisjoint(PROGRAM_IDS[1:]) for statement in body):
        ids = [fmod(program, across)]
    else:
        rest = trunc_divide(program, across)
        ids = [fmod(program, across), fmod(rest, down), trunc_divide(rest, down)]
    cells = [tile.value for tile in PROGRAM_IDS[: len(ids)]]
    return Set.of(cells, [x.to(DataType.int32) for x in ids])
