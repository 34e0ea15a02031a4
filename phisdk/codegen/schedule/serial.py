"""Schedules for a program that is one thread, whose last axis becomes the lanes of vectors."""

from __future__ import annotations

from phisdk.codegen.loops import Lowered
from phisdk.codegen.schedule.types import (
    Schedule,
    Scheduled,
    Tiling,
    accumulates,
    column_dims,
    goes_in_order,
    row_dims,
    transposed_dim,
)
from phisdk.codegen.target import Target
from phisdk.core.shapes import ceil_div, floor_power_of_two

LONGEST_BLOCK = 16384
SQUARE = 64
"""A transposition goes in squares this wide, so that both sides use whole cache lines."""
SUMMED_BLOCK = 256
"""A sum in order starts afresh after this many terms, which keeps rounding errors small."""
LONGEST_PART = 1 << 16
"""Longer sums are split, for accuracy as well as speed."""
MOST_PARTS = 512
SHORT_ROW = 16


def for_one_thread(lowered: Lowered, target: Target, may_split: bool) -> Scheduled:
    loops = lowered.loops
    if not loops.inner:
        return _pointwise(lowered, target)
    room = floor_power_of_two(target.private_bytes // 8)
    row_step, rows_adjoin = 1, _rows_go_together(lowered, target)
    if rows_adjoin:
        widest = SUMMED_BLOCK if loops.scans else 1024
        rows = Tiling(row_dims(loops), min(widest, room), flat=False)
        block = min(SQUARE, room // rows.block) if loops.scans else SUMMED_BLOCK
        row_step = min(rows.block, ceil_div(lowered.rows, 16 * target.threads) * 16)
    else:
        rows = Tiling(row_dims(loops))
        block = min(SUMMED_BLOCK if loops.scans else LONGEST_BLOCK, max(room, SHORT_ROW))
    in_order = goes_in_order(loops, target)
    columns = Tiling(column_dims(loops), 1 if in_order else block, flat=False)
    tiles = columns.tiles(lowered.sizes, columns.block)

    parts = 1
    if may_split and not (in_order or accumulates(loops)):
        idle = target.threads // rows.tiles(lowered.sizes, row_step)
        for_speed = min(idle, lowered.length * row_step // max(4 * target.grain, 256))
        for_accuracy = ceil_div(lowered.length, LONGEST_PART) if not loops.scans else 1
        parts = max(min(max(for_speed, for_accuracy), MOST_PARTS, tiles), 1)
    schedule = Schedule("looped", rows, columns, rows_adjoin)
    if parts > 1:
        schedule = schedule._replace(form="split", most_parts=MOST_PARTS)
    elif tiles == 1 and not (rows_adjoin or loops.scans):
        schedule = schedule._replace(form="whole")
    return Scheduled(lowered, schedule, row_step, parts=parts)


def _pointwise(lowered: Lowered, target: Target) -> Scheduled:
    *leading, last = row_dims(lowered.loops)
    if target.grain >= SQUARE**2 and (across := transposed_dim(lowered)) is not None:
        leading.remove(across)
        rows, columns = Tiling((*leading, across), SQUARE, False), Tiling((last,), SQUARE, False)
        return Scheduled(lowered, Schedule("pointwise", rows, columns))
    rows = Tiling(tuple(leading), SUMMED_BLOCK, flat=False) if leading else Tiling()
    length = lowered.sizes[last]
    column_step = min(target.grain, LONGEST_BLOCK)
    row_step = min(max(target.grain // length, 1), rows.block)
    schedule = Schedule("pointwise", rows, Tiling((last,), LONGEST_BLOCK, flat=False))
    return Scheduled(lowered, schedule, row_step, column_step)


def _rows_go_together(lowered: Lowered, target: Target) -> bool:
    """Whether rows are short, or lie closer together than their own elements."""
    loops = lowered.loops
    if lowered.values[loops.outer[-1]] < 8 or target.grain < SUMMED_BLOCK:
        return False
    moving = [x for x in loops.operands if x.dtype and x.varies]
    strided_along = sum(isinstance(x.inner[-1], str) for x in moving)
    strided_across = sum(isinstance(x.outer[-1], str) for x in moving)
    scatters = any(x.offset is not None and x.operand.outer[-1] == 1 for x in loops.stores)
    return strided_along > strided_across or scatters or lowered.length < SHORT_ROW
