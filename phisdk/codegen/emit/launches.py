"""The grids and arguments with which a scheduled kernel runs."""

from __future__ import annotations

import math
from functools import lru_cache

from phisdk.codegen.calls import Argument, Call, Scratch, Slot, Special
from phisdk.codegen.emit.base import ERRORS
from phisdk.codegen.emit.product import ProductEmitter
from phisdk.codegen.emit.rows import RowEmitter, passes, passes_along_rows
from phisdk.codegen.loops import Loops
from phisdk.codegen.schedule.types import Schedule, Scheduled
from phisdk.core.errors import LimitError
from phisdk.core.shapes import ceil_div
from phisdk.ir.statements import Kernel


@lru_cache(maxsize=4096)
def kernel_for(loops: Loops, schedule: Schedule) -> Kernel:
    return (ProductEmitter if schedule.form == "product" else RowEmitter)(loops, schedule).kernel()


def calls_for(scheduled: Scheduled) -> list[Call]:
    lowered, schedule = scheduled.lowered, scheduled.schedule
    loops, sizes = lowered.loops, lowered.sizes
    kernel = kernel_for(loops, schedule)
    arguments: dict[str, Argument] = {**lowered.values, ERRORS.name: Special.ERROR_WORD}
    arguments |= {operand.name: Slot(operand.slot) for operand in loops.operands}
    arguments |= {number.name: Slot(number.slot) for number in loops.numbers}
    counts = {}
    for name, tiling, step in (
        ("rows", schedule.rows, scheduled.row_step or schedule.rows.block),
        ("columns", schedule.columns, scheduled.column_step or schedule.columns.block),
        ("depth", schedule.depth, schedule.depth.block),
    ):
        own = [sizes[dim] for dim in tiling.dims] or [1]
        counts[name] = tiling.tiles(sizes, step)
        arguments |= {f"{name}_total": math.prod(own), f"{name}_step": step}
        arguments[f"{name}_across"] = ceil_div(own[-1], step)

    chunk = ceil_div(counts["columns"], scheduled.parts)
    parts = ceil_div(counts["columns"], chunk)
    arguments |= {"column_tiles": counts["columns"], "chunk": chunk, "parts": parts}
    for name, dtype in kernel.buffers:
        arguments.setdefault(name, Scratch(dtype, counts["rows"] * parts * schedule.rows.block))
    if schedule.form == "split":
        spreads = [parts] * len(passes(loops)) + [parts if passes_along_rows(loops) else 1]
    else:
        spreads = [counts["columns"] if schedule.form in ("pointwise", "product") else 1]
    if counts["rows"] * max(spreads) >= 2**31:
        raise LimitError(f"{math.prod(sizes):,} elements need more than 2**31 programs")
    return [
        Call(
            kernel,
            (counts["rows"] * spread, 1, 1),
            arguments | {"stage": stage, "spread": spread},
            math.prod(sizes) // (counts["rows"] * max(spreads)),
            scheduled.warps,
            frozenset() if schedule.is_tiny else _addressing(loops, schedule),
        )
        for stage, spread in enumerate(spreads)
    ]


def _addressing(loops: Loops, schedule: Schedule) -> frozenset[str]:
    names = {"columns_total", *loops.outer[1:], *loops.inner[1:]}
    names.update(str(step) for x in loops.operands if x.dtype for step in x.steps)
    if any(x.outer[-1] == 1 and (x.varies or not loops.inner) for x in loops.operands):
        names.add("rows_total")
    for node in loops.nodes:
        if (
            node.kind in ("mul", "add") and node.args[1].kind == "size"
        ):  # A fetch's stride or start.
            names.add(node.args[1].value)
    return frozenset(names)
