"""A matrix product in one thread: a block of the result stays in vector registers."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING

from phisdk.codegen.lower.bounds import Span, narrowed, with_linear_addresses
from phisdk.codegen.lower.statements import (
    LoadVector,
    MultiplyAdd,
    StoreVector,
    Vector,
    ZeroVector,
)
from phisdk.codegen.target import Target
from phisdk.ir.affine import reading_axis
from phisdk.ir.combiners import combiner_for
from phisdk.ir.expr import Expr
from phisdk.ir.functions import minimum
from phisdk.ir.simplify import substitute
from phisdk.ir.statements import Assign, Dot, Reduce
from phisdk.ir.tiles import TRUE, Axis, all_of, axes_in, axes_of, conjuncts, exact_sum, literal

if TYPE_CHECKING:
    from phisdk.codegen.lower.serial import SerialLowering

_FEW_ROWS = 2
_MOST_ROWS = 16


def register_block(target: Target, vectors: int) -> tuple[int, int]:
    """The most rows and vectors of a result that fit the registers beside the operands."""
    vectors = min(vectors, max(target.registers // 8, 1))
    return max(min(target.registers * 3 // 4 // vectors, _MOST_ROWS), 1), vectors


def lower_dot(lowering: SerialLowering, dot: Dot) -> None:
    rank = len(dot.result.shape)
    rows, columns = (
        Axis(position, dot.result.shape[position]) for position in (rank - 2, rank - 1)
    )
    lies_along_depth = reading_axis(dot.right) == dot.depth_axis
    if dot.depth == 1 or columns.size == 1 or (rows.size <= _FEW_ROWS and lies_along_depth):
        _as_sums(lowering, dot)
    else:
        _in_registers(lowering, dot, rows, columns)


def _as_sums(lowering: SerialLowering, dot: Dot) -> None:
    result = dot.result
    sums = lowering.tile(result.dtype, (*result.shape, 1))
    combiner, products = combiner_for("sum", result.dtype), dot.left * dot.right
    lowering.lower(Reduce((sums,), dot.shape, len(result.shape), (products,), combiner, dot.mask))
    lowering.lower(
        Assign(result, dot.initial + sums.value, _along(dot.mask, axes_in(result.shape)))
    )


def _along(mask: Expr, axes: list[Axis]) -> Expr:
    return all_of(x for x in conjuncts(mask) if set(axes_of(x)) <= set(axes))


def _packed(lowering: SerialLowering, value: Expr, mask: Expr, order: list[Axis]) -> Expr:
    """`value`, read from a tile whose axes are in `order`."""
    coordinates = tuple(axis.coordinate for axis in order)
    shape = tuple(axis.size for axis in order)
    if value.kind == "element" and value.args == coordinates and value.value.shape == shape:
        return value
    tile = lowering.tile(value.dtype, shape)
    moved = {
        axis.coordinate: Axis(position, axis.size).coordinate
        for position, axis in enumerate(order)
        if axis.size > 1
    }
    lowering.lower(Assign(tile, *substitute([value, mask], moved)))
    return tile.at(coordinates)


def _in_registers(lowering: SerialLowering, dot: Dot, rows: Axis, columns: Axis) -> None:
    result, depth = dot.result, dot.depth_axis
    batch = [Axis(position, size) for position, size in enumerate(result.shape[:-2])]
    # Columns past the mask are multiplied too, so they must hold numbers.
    right = _packed(lowering, dot.right, _along(dot.mask, [depth]), [*batch, depth, columns])
    (left,) = substitute([dot.left], dict.fromkeys(conjuncts(dot.mask), TRUE))
    is_plain_load = left.kind == "load" and left.args[2] is TRUE and reading_axis(left) == depth
    if left.kind != "element" and not is_plain_load:
        order = [depth, rows] if reading_axis(left) == rows else [rows, depth]
        left = _packed(lowering, dot.left, _along(dot.mask, order), [*batch, *order])
    starts_at_zero = dot.initial.kind == "const" and dot.initial.value == 0
    if not starts_at_zero and dot.initial is not result.value:
        lowering.lower(Assign(result, dot.initial))

    lanes = min(lowering.lanes(result.dtype), columns.size) if lowering.features.vectors else 1
    most_rows, count = register_block(lowering.target, columns.size // lanes)
    height = max(n for n in range(1, most_rows + 1) if rows.size % n == 0)
    row_stop, column_stop, depth_stop = (
        narrowed(Span.whole(axis), axis, conjuncts(_along(dot.mask, [axis]))).stop
        for axis in (rows, columns, depth)
    )

    def vector() -> Vector:
        return Vector(lowering.tile(result.dtype).name, result.dtype, lanes)

    def at(node: Expr, row: Expr, column: Expr) -> Expr:
        moves = {rows.coordinate: row, columns.coordinate: column}
        return substitute([node], {x: y for x, y in moves.items() if x.kind == "axis"})[0]

    with ExitStack() as loops:
        for axis in axes_in(result.shape[:-2]):
            loops.enter_context(lowering.loop(0, axis.size, over=axis))
        edge = loops.enter_context(lowering.loop(0, column_stop, count * lanes))
        top = loops.enter_context(lowering.loop(0, row_stop, height))
        down = [exact_sum(top, literal(i, top.dtype)) for i in range(height)]
        across = [exact_sum(edge, literal(i * lanes, edge.dtype)) for i in range(count)]
        sums = {(row, column): vector() for row in down for column in across}
        for total in sums.values():
            lowering.add(ZeroVector(total))
        with lowering.loop(0, depth_stop, over=depth):
            line = {column: vector() for column in across}
            for column, loaded in line.items():
                lowering.add(LoadVector(loaded, at(right, top, column)))
            for row in down:
                # A row past the mask repeats the last one, and nobody reads its result.
                valid = row if row_stop.kind == "const" else minimum(row, row_stop - 1)
                (factor,) = with_linear_addresses([at(left, valid, edge)], depth)
                for column, loaded in line.items():
                    lowering.add(MultiplyAdd(sums[row, column], factor, loaded))
        for (row, column), total in sums.items():
            lowering.add(StoreVector(at(result.value, row, column), total, not starts_at_zero))
