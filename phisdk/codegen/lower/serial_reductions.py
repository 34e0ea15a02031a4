"""Reductions and scans in one thread."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from phisdk.codegen.lower.base import padded
from phisdk.codegen.lower.bounds import Span, with_linear_addresses
from phisdk.codegen.lower.statements import Set
from phisdk.core.dtype import DataType
from phisdk.ir.expr import Expr
from phisdk.ir.simplify import substitute
from phisdk.ir.statements import Assign, Combiner, Reduce, Scan
from phisdk.ir.tiles import Axis, Tile, all_of, axes_in, conjuncts, exact_sum, literal, sources

if TYPE_CHECKING:
    from phisdk.codegen.lower.serial import SerialLowering

_LONG_AXIS = 512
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


def lower_reduce(lowering: SerialLowering, statement: Reduce) -> None:
    axis = Axis(statement.axis, statement.shape[statement.axis])
    values, combiner = padded(statement), statement.combiner
    if axis.size == 1:
        return _start(lowering, statement, statement.results, values)
    is_inner = axes_in(statement.shape)[-1] == axis
    lanes = lowering.lanes(max((x.dtype for x in values), key=lambda dtype: dtype.itemsize))
    if is_inner and lowering.vectorizes and axis.size >= 2 * lanes > 2:
        width = lanes * (_CHAINS if axis.size >= _LONG_AXIS else 1)
        return _reduce_in_lanes(lowering, statement, axis, width)
    mask = statement.mask if combiner.identities else axis.coordinate >= 1
    _start(lowering, statement, statement.results, combiner.identities or _first(values, axis))
    totals = [result.value for result in statement.results]
    step = Set.of(totals, combiner(totals, values))
    lowering.each(statement.shape, mask, [step], in_order=is_inner)


def _reduce_in_lanes(lowering: SerialLowering, statement: Reduce, axis: Axis, width: int) -> None:
    """Each of `width` lanes combines every `width`-th value, and a tree combines the lanes."""
    combiner = statement.combiner
    lane = Axis(len(statement.shape), width)
    partials = [lowering.tile(value.dtype, (width,)) for value in statement.values]
    cells = [partial.at([lane.coordinate]) for partial in partials]
    mask = statement.mask if combiner.identities else axis.coordinate >= width

    def step(values: Sequence[Expr], start: Expr, count: Expr | int) -> None:
        later = substitute(values, {axis.coordinate: exact_sum(start, lane.coordinate)})
        with lowering.loop(0, count, over=lane, simd=True):
            lowering.add(Set.of(cells, combiner(cells, later)))

    with lowering.rows(axes_in(statement.shape)[:-1], axis, mask) as span:
        first = substitute(statement.values, {axis.coordinate: lane.coordinate})
        with lowering.loop(0, width, over=lane, simd=True):
            lowering.add(Set.of(cells, combiner.identities or first))
        values = substitute(padded(statement), span.known)
        for part in lowering.parts(span._replace(known={}), axis, list(values), simd=True):
            plain = with_linear_addresses(substitute(values, part.known), axis)
            if _is_idle(plain, combiner):
                continue
            remainder = _remainder(part, width)
            with lowering.loop(part.start, part.stop - remainder, width) as start:
                step(plain, start, width)
            step(plain, part.stop - remainder, remainder)
        _combine_lanes(lowering, partials, combiner, lane.position)
        totals = [partial.at([literal(0, DataType.int32)]) for partial in partials]
        lowering.add(Set.of([result.value for result in statement.results], totals))


def _is_idle(values: Sequence[Expr], combiner: Combiner) -> bool:
    return tuple(values) == combiner.identities


def _remainder(span: Span, width: int) -> Expr:
    return (span.stop - span.start) & width - 1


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
