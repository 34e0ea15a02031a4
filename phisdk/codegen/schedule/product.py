"""Finding matrix products among sums, and choosing their tiles."""

from __future__ import annotations

import math
from collections.abc import Iterator

from phisdk.codegen.loops import Fault, Loops, Lowered
from phisdk.codegen.lower.dot import register_block
from phisdk.codegen.schedule.types import Schedule, Scheduled, Tiling, column_dims, row_dims
from phisdk.codegen.target import Target
from phisdk.core.shapes import ceil_div, floor_power_of_two
from phisdk.ir.expr import REDUCTIONS, Expr, walk

FEWEST_ROWS = 3
FEWEST_PRODUCTS = 4096
"""Thinner or smaller products run as plain sums, which read each element once."""
_PANEL_ROWS = 240
"""A multiple of every register block's height, and of a vector's length."""
_PANEL_DEPTH = 128


def factors(loops: Loops, total: Expr, row: int, column: int) -> tuple[Expr, Expr] | None:
    """A sum's terms as a left factor that ignores `column` and a right one that ignores `row`."""
    terms = total.args[0]
    if total.kind != "sum" or terms.kind != "mul" or not total.dtype.is_float:
        return None
    for left, right in (terms.args, terms.args[::-1]):
        if column not in loops.dims_of(left) and row not in loops.dims_of(right):
            return left, right
    return None


def is_of_operands(loops: Loops, fault: Fault) -> bool:
    """Whether a fault can be found before any sum is complete."""
    is_early = all(node.kind not in REDUCTIONS for node in walk([fault.condition]))
    return is_early and fault.condition in loops.varying


def for_product(lowered: Lowered, target: Target) -> Scheduled | None:
    loops, sizes = lowered.loops, lowered.sizes
    roots = [root for store in loops.stores for root in store.roots]
    roots += [x.condition for x in loops.faults if not is_of_operands(loops, x)]
    if (
        target.compiles_tiles
        or len(loops.stages) != 1
        or len(loops.inner) != 1
        or math.prod(sizes) < FEWEST_PRODUCTS
        or any(store.operand.varies for store in loops.stores)
        or not loops.varying.isdisjoint(roots)
    ):
        return None
    dims = [dim for dim in row_dims(loops) if sizes[dim] >= FEWEST_ROWS]
    options = [
        option
        for row in dims
        for column in dims
        if row != column and all(factors(loops, x, row, column) for x in loops.stages[0])
        for option in _options(lowered, target, row, column)
    ]
    return min(options, key=lambda option: option[0])[1] if options else None


def _options(
    lowered: Lowered, target: Target, row: int, column: int
) -> Iterator[tuple[float, Scheduled]]:
    """Each way to tile with `column` along the vectors, and its rough cost in cycles."""
    loops, sizes = lowered.loops, lowered.sizes
    m, n, k, depth = sizes[row], sizes[column], sizes[-1], len(sizes) - 1
    batch = tuple(dim for dim in row_dims(loops) if dim not in (row, column))
    matrices = math.prod(sizes[dim] for dim in batch)
    total = loops.stages[0][0]
    lanes = max(target.vector_bytes // total.dtype.itemsize, 1)
    pair = factors(loops, total, row, column)
    assert pair
    left, right = pair

    def scheduled(height: int, width: int, block_depth: int, row_step: int) -> Scheduled:
        rows, columns = Tiling((*batch, row), height, False), Tiling((column,), width, False)
        steps = Tiling(column_dims(loops), block_depth, False)
        return Scheduled(lowered, Schedule("product", rows, columns, depth=steps), row_step)

    def copying(value: Expr, along: int, across: int) -> float:
        """For each element: a vector copy, a transposition, or one at a time."""
        reads = [loops.by_name[x.value] for x in walk([value]) if x.kind in ("input", "fetch")]
        if all(x.steps[along] in (0, 1) for x in reads):
            return 1 / lanes
        return 5 / lanes if all(x.steps[across] in (0, 1) for x in reads) else 1.5

    writing = 1 / lanes if loops.stores[0].operand.steps[column] == 1 else 5 / lanes
    if not target.is_serial:
        side = 64 if min(m, n) >= 64 and target.group_size >= 128 else 32
        yield matrices * (m * n * writing + m + n), scheduled(side, side, 16, side)
        return
    for wanted in (4, 2, 1):
        height, vectors = register_block(target, wanted)
        width = vectors * lanes
        room = target.private_bytes // (total.dtype.itemsize * width * len(loops.stages[0]))
        block_depth = min(floor_power_of_two(room // 4), _PANEL_DEPTH)
        block_rows = min(max(room // 2 // height, 1) * height, _PANEL_ROWS)
        across = ceil_div(n, width)
        down = max(ceil_div(m, block_rows), target.threads // (matrices * across))
        row_step = ceil_div(m, down * height) * height
        multiplying = ceil_div(m, height) * height * across * k * max(vectors / 2, 0.65)
        is_read_in_place = left.kind == "input" and loops.by_name[left.value].steps[depth] == 1
        packing = ceil_div(m, row_step) * across * width * k * copying(right, column, depth)
        if not is_read_in_place:
            packing += across * m * k * min(copying(left, depth, row), copying(left, row, depth))
        cost = matrices * (multiplying + packing + m * n * writing)
        yield cost, scheduled(block_rows, width, block_depth, row_step)
