"""Reductions and scans in one thread."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from phisdk.codegen.lower.base import padded
from phisdk.codegen.lower.bounds import Span, with_linear_addresses
from phisdk.codegen.lower.statements import Prefetch, Set
from phisdk.core.dtype import DataType
from phisdk.ir.affine import contiguous_axis, reading_axis
from phisdk.ir.expr import Expr, walk
from phisdk.ir.functions import maximum
from phisdk.ir.simplify import substitute
from phisdk.ir.statements import Assign, Combiner, Reduce, Scan, Statement
from phisdk.ir.tiles import (
    TRUE,
    Axis,
    Tile,
    all_of,
    axes_in,
    conjuncts,
    coordinates,
    exact_sum,
    literal,
    sources,
)

if TYPE_CHECKING:
    from phisdk.codegen.lower.serial import SerialLowering

_LONG_AXIS = 512
_CACHE_LINE = 64
_CHAINS = 4
"""Along a long axis, this many vectors of partial results hide the latency of each step."""


def _first(values: Sequence[Expr], axis: Axis) -> tuple[Expr, ...]:
    return substitute(values, {axis.coordinate: literal(0, DataType.int32)})


def _across(mask: Expr, axis: Axis) -> Expr:
    """What a mask says of the other axes."""
    return all_of(condition for condition in conjuncts(mask) if axis not in sources(condition))


def _start(
    lowering: SerialLowering,
    statement: Reduce | Scan,
    totals: Sequence[Tile],
    first: Sequence[Expr],
) -> None:
    axis = Axis(statement.axis, statement.shape[statement.axis])
    for total, value in zip(totals, first, strict=True):
        lowering.lower(Assign(total, value, _across(statement.mask, axis)))


def _lane_count(lowering: SerialLowering, statement: Reduce) -> int:
    """How many partial results a reduction along the last axis keeps; 0 if it goes in order."""
    axis = Axis(statement.axis, statement.shape[statement.axis])
    lanes = min(lowering.lanes(value.dtype) for value in statement.values)
    if not lowering.vectorizes or axes_in(statement.shape)[-1:] != [axis]:
        return 0
    return lanes * (_CHAINS if axis.size >= _LONG_AXIS else 1) * (axis.size >= 2 * lanes > 2)


def reduce_while_assigning(lowering: SerialLowering, first: Statement, second: Statement) -> bool:
    """Lowers both in one pass, if the second reduces a value that the first keeps for later."""
    if not (
        isinstance(first, Assign) and isinstance(second, Reduce) and second.combiner.identities
    ):
        return False
    tile, width = first.target, _lane_count(lowering, second)
    reads = [x for x in walk(second.expressions) if x.kind == "element" and x.value == tile]
    is_aligned = axes_in(tile.shape) == axes_in(second.shape) and reads == [tile.value]
    axis = Axis(second.axis, second.shape[second.axis])
    is_along = reading_axis(first.value) in (None, axis) and tile not in first.reads
    if not (width and is_aligned and is_along and first.mask is second.mask):
        return False
    fused = second.with_expressions(substitute(second.expressions, {tile.value: first.value}))
    _reduce_in_lanes(lowering, fused, axis, width, first)
    return True


def lower_reduce(lowering: SerialLowering, statement: Reduce) -> None:
    axis = Axis(statement.axis, statement.shape[statement.axis])
    values, combiner = padded(statement), statement.combiner
    if axis.size == 1:
        return _start(lowering, statement, statement.results, values)
    if width := _lane_count(lowering, statement):
        return _reduce_in_lanes(lowering, statement, axis, width)
    is_inner = axes_in(statement.shape)[-1] == axis
    mask = statement.mask if combiner.identities else axis.coordinate >= 1
    _start(lowering, statement, statement.results, combiner.identities or _first(values, axis))
    totals = [result.value for result in statement.results]
    step = Set.of(totals, combiner(totals, values))
    lowering.each(statement.shape, mask, [step], in_order=is_inner)


def _reduce_in_lanes(
    lowering: SerialLowering, statement: Reduce, axis: Axis, width: int, kept: Assign | None = None
) -> None:
    """Each of `width` lanes combines every `width`-th value, and a tree combines the lanes."""
    combiner = statement.combiner
    lane = Axis(len(statement.shape), width)
    partials = [lowering.tile(value.dtype, (width,)) for value in statement.values]
    cells = [partial.at([lane.coordinate]) for partial in partials]
    mask = statement.mask if combiner.identities else axis.coordinate >= width

    def step(values: Sequence[Expr], start: Expr, count: Expr | int) -> None:
        """`values` are those to combine, then the kept tile's cell and value if there is one."""
        here = substitute(values, {axis.coordinate: exact_sum(start, lane.coordinate)})
        later, keeping = here[: len(cells)], here[len(cells) :]
        with lowering.loop(0, count, over=lane, simd=True):
            lowering.add(Set.of([*cells, *keeping[:1]], [*combiner(cells, later), *keeping[1:]]))

    outer, by_row = axes_in(statement.shape)[:-1], []
    is_block = (
        len(outer) == 1 and outer[0].size % width == 0 and width == lowering.lanes(cells[0].dtype)
    )
    if is_block and lowering.transposer and combiner.identities and statement.mask is TRUE:
        by_row = [lowering.tile(partial.dtype, (outer[0].size, width)) for partial in partials]
    with lowering.rows(outer, axis, mask) as (known, span):
        first = substitute(statement.values, {axis.coordinate: lane.coordinate})
        with lowering.loop(0, width, over=lane, simd=True):
            lowering.add(Set.of(cells, combiner.identities or first))
        keeping = [kept.target.value, kept.value] if kept else []
        values = substitute([*padded(statement), *keeping], known)
        for part in lowering.parts(span, axis, list(values), width):
            plain = with_linear_addresses(substitute(values, part.known), axis)
            if tuple(plain) == combiner.identities:
                continue
            remainder = _remainder(part, width)
            with lowering.loop(part.start, part.stop - remainder, width) as start:
                if kept and lowering.features.prefetches:
                    _prefetch_next_row(lowering, plain, axis, start, part.stop, width)
                step(plain, start, width)
            step(plain, part.stop - remainder, remainder)
        if by_row:
            where = [outer[0].coordinate, lane.coordinate]
            with lowering.loop(0, width, over=lane, simd=True):
                lowering.add(Set.of([tile.at(where) for tile in by_row], cells))
        else:
            _combine_lanes(lowering, partials, combiner, lane.position)
            totals = [partial.at([literal(0, DataType.int32)]) for partial in partials]
            lowering.add(Set.of([result.value for result in statement.results], totals))
    if by_row:
        _combine_rows(lowering, statement, by_row)


def _prefetch_next_row(
    lowering: SerialLowering, roots: Sequence[Expr], axis: Axis, start: Expr, stop: Expr, width: int
) -> None:
    """While a costly pass leaves memory idle, fetch what follows the row: usually the next one."""
    for node in walk(roots):
        if node.kind == "load" and node.args[2] is TRUE and contiguous_axis(node) == axis:
            for lane in range(0, width, _CACHE_LINE // node.dtype.itemsize):
                ahead = {axis.coordinate: start + stop + lane}
                lowering.add(Prefetch(substitute([node], ahead)[0]))


def _combine_rows(lowering: SerialLowering, statement: Reduce, by_row: Sequence[Tile]) -> None:
    """Transposed, the lanes of many rows combine in whole vectors."""
    shape = by_row[0].shape[::-1]
    lane, row = coordinates(shape)
    totals = tuple(lowering.tile(tile.dtype, (1, shape[1])) for tile in by_row)
    values = tuple(tile.at([row, lane]) for tile in by_row)
    lowering.lower(Reduce(totals, shape, 0, values, statement.combiner))
    for result, total in zip(statement.results, totals, strict=True):
        (axis,) = axes_in(result.shape)
        lowering.lower(Assign(result, total.at([literal(0, DataType.int32), axis.coordinate])))


def _remainder(span: Span, width: int) -> Expr:
    """What is left of a span after as many steps of `width` as fit."""

    def is_multiple(x: Expr) -> bool:
        factor = x.args[1] if x.kind == "bitwise_and" else x
        return factor.kind == "const" and factor.value % width == 0

    if is_multiple(span.start) and is_multiple(span.stop):
        return literal(0, DataType.int32)
    return maximum(span.stop - span.start, 0) & width - 1


def _combine_lanes(
    lowering: SerialLowering, partials: Sequence[Tile], combiner: Combiner, position: int
) -> None:
    half = partials[0].size // 2
    while half:
        lane = Axis(position, half)
        beyond = exact_sum(lane.coordinate, literal(half, DataType.int32))
        low = [partial.at([lane.coordinate]) for partial in partials]
        step = Set.of(low, combiner(low, [partial.at([beyond]) for partial in partials]))
        if half == 1:
            lowering.add(step)
        else:
            with lowering.loop(0, half, over=lane, simd=True):
                lowering.add(step)
        half //= 2


def lower_scan(lowering: SerialLowering, statement: Scan) -> None:
    shape, axis = statement.shape, Axis(statement.axis, statement.shape[statement.axis])
    values, cells = padded(statement), tuple(result.value for result in statement.results)
    if statement.reverse and axis.size > 1:
        backwards = {axis.coordinate: axis.size - 1 - axis.coordinate}
        values, cells = substitute(values, backwards), substitute(cells, backwards)
    kept = (*shape[: axis.position], 1, *shape[axis.position + 1 :])
    running = [lowering.tile(value.dtype, kept) for value in values]
    totals = [total.value for total in running]
    _start(lowering, statement, running, _first(values, axis) if axis.size > 1 else values)
    first_cells = _first(cells, axis) if axis.size > 1 else cells
    lowering.each(kept, _across(statement.mask, axis), [Set.of(first_cells, totals)])
    if axis.size > 1:
        combined = statement.combiner(totals, values)
        step = Set.of([*totals, *cells], [*combined, *combined])
        mask = all_of([statement.mask, axis.coordinate >= 1])
        lowering.each(shape, mask, [step], in_order=axes_in(shape)[-1] == axis)
