"""Schedules for a program of many threads, in which neighbouring threads should read neighbours."""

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
from phisdk.core.shapes import ceil_div, ceil_power_of_two

MOST_PARTS = 1024
_TILE = 2048
_INTERPRETED_TILE = 2**18
_LONGEST_INTERPRETED_ROW = 2**16


def for_lanes(lowered: Lowered, target: Target, may_split: bool) -> Scheduled:
    loops = lowered.loops
    if not loops.inner:
        return _pointwise(lowered, target)
    if target.interpreted:
        block = min(ceil_power_of_two(lowered.length), _LONGEST_INTERPRETED_ROW)
        height = min(ceil_power_of_two(lowered.rows), _INTERPRETED_TILE // block)
        return _along_rows(lowered, height, block, rows_adjoin=False)
    if goes_in_order(loops, target):
        return _along_rows(lowered, target.group_size, 1, rows_adjoin=True, uses_atomics=False)

    streamed = [x for x in loops.operands if x.dtype and x.varies]
    rows_adjoin = lowered.rows > 1 and any(x.outer[-1] == 1 != x.inner[-1] for x in streamed)
    if rows_adjoin:
        height = min(ceil_power_of_two(lowered.rows), 64)
        widest = _TILE // height
    else:
        row_bytes = sum(max(x.dtype.itemsize, 4) for x in streamed if x.dtype)
        height, widest = 1, 8192 if row_bytes <= 16 else 4096 if row_bytes <= 32 else _TILE
        if not target.compiles_tiles:  # A group has a fixed size, and so fewer registers.
            widest = _TILE
    if lowered.length <= widest:
        block = max(ceil_power_of_two(lowered.length), 4)
        elements = max(block * height, 1024)
        warps = 4 if elements == 1024 else 8 if elements <= widest // 2 or height > 1 else 16
        return _along_rows(lowered, elements // block, block, rows_adjoin)._replace(warps=warps)

    block = _TILE // height
    looped = _along_rows(lowered, height, block, rows_adjoin)
    looped = looped._replace(warps=1024 // target.group_size)
    wanted = ceil_div(target.threads // target.group_size, ceil_div(lowered.rows, height))
    most_parts = min(block, MOST_PARTS)
    parts = min(wanted, lowered.length // (4 * block), most_parts)
    if parts <= 2 or not may_split:
        return looped
    return looped._replace(
        schedule=looped.schedule._replace(form="split", most_parts=most_parts), parts=parts
    )


def _along_rows(
    lowered: Lowered, height: int, block: int, rows_adjoin: bool, uses_atomics: bool = True
) -> Scheduled:
    loops = lowered.loops
    schedule = Schedule(
        "whole" if lowered.length <= block else "looped",
        Tiling(row_dims(loops) if lowered.rows > 1 else (), height if lowered.rows > 1 else 1),
        Tiling(column_dims(loops), block),
        rows_adjoin,
        uses_atomics=uses_atomics and accumulates(loops),
    )
    return Scheduled(lowered, schedule)


def _pointwise(lowered: Lowered, target: Target) -> Scheduled:
    dims = row_dims(lowered.loops)
    if target.interpreted:
        block = min(ceil_power_of_two(lowered.rows), _INTERPRETED_TILE)
    elif transposed_dim(lowered) == len(dims) - 2:
        # Square tiles let both a tensor and its transpose move in whole cache lines.
        schedule = Schedule("pointwise", Tiling(dims[:-1], 64), Tiling(dims[-1:], 32))
        return Scheduled(lowered, schedule, warps=8)
    else:
        sizes = [operand.dtype.itemsize for operand in lowered.loops.operands if operand.dtype]
        block = target.group_size * max(16 // min(sizes), 8 if sum(sizes) <= 16 else 4)
    return Scheduled(lowered, Schedule("pointwise", Tiling(), Tiling(dims, block)))
