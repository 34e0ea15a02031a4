"""Operations that only move values between positions, and so only rewrite coordinates."""

from __future__ import annotations

import math
from collections.abc import Sequence

from phisdk.core.dtype import DataType
from phisdk.core.shapes import Shape, contiguous_strides
from phisdk.ir.cost import COSTLY, own_cost
from phisdk.ir.expr import Expr, walk
from phisdk.ir.simplify import substitute
from phisdk.ir.tiles import axes_in, axes_of, coordinates, exact_sum, literal
from phisdk.triton.ttir.elementwise import selected
from phisdk.triton.ttir.parser import Operation
from phisdk.triton.ttir.translator import Translator, Value, rule

_ZERO = literal(0, DataType.int32)
_DIVISIONS = ("trunc_divide", "fmod")


def seen_at(x: Value, shape: Shape, where: Sequence[Expr]) -> Value:
    """The tensor of `shape` that shows `x` at the coordinates `where`."""
    pairs = zip(coordinates(x.shape), where, strict=True)
    moves = {old: new for old, new in pairs if old.kind == "axis" and old is not new}
    expr, base = substitute([x.expr, x.base], moves) if moves else (x.expr, x.base)
    return Value(x.type._replace(shape=shape), expr, base)


def _view(translator: Translator, x: Value, shape: Shape, where: Sequence[Expr]) -> Value:
    """Under other coordinates a value would not be recognised, and so be computed again.

    Divisions stay: in an address, a mask may yet remove them.
    """
    nodes = (node for node in walk([x.expr]) if node.kind not in _DIVISIONS and axes_of(node))
    if not x.type.is_pointer and sum(map(own_cost, nodes)) >= COSTLY:
        x = translator.kept(x)
    return seen_at(x, shape, where)


@rule("tt.splat", "tt.broadcast", "tt.unsplat")
def _broadcast(_: Translator, operation: Operation, x: Value) -> Value:
    shape = () if operation.name == "tt.unsplat" else operation.type.shape
    return x._replace(type=x.type._replace(shape=shape))


@rule("tt.reshape", "tt.expand_dims")
def _reshape(translator: Translator, operation: Operation, x: Value) -> Value:
    """Every size is a power of two, so each coordinate is a field of the position's bits."""
    shape = operation.type.shape
    steps = contiguous_strides(shape)
    where = []
    for size, stride in zip(x.shape, contiguous_strides(x.shape), strict=True):
        coordinate = _ZERO
        for axis in axes_in(shape):
            step = steps[axis.position]
            low, high = max(step, stride), min(step * axis.size, stride * size)
            if low < high:
                field = axis.coordinate >> int(math.log2(low // step))
                field = field if high == step * axis.size else field & high // low - 1
                coordinate = exact_sum(coordinate, field * (low // stride))
        where.append(coordinate)
    return _view(translator, x, shape, substitute(where, {}))


@rule("tt.trans")
def _permute(translator: Translator, operation: Operation, x: Value) -> Value:
    order, new = operation.integers("order"), coordinates(operation.type.shape)
    where = [new[order.index(position)] for position in range(len(order))]
    return _view(translator, x, operation.type.shape, where)


@rule("tt.join")
def _join(_: Translator, operation: Operation, first: Value, second: Value) -> Value:
    joined = selected(coordinates(operation.type.shape)[-1].eq(0), first, second)
    return joined._replace(type=operation.type)


@rule("tt.split")
def _split(translator: Translator, _: Operation, x: Value) -> list[Value]:
    shape = x.shape[:-1]
    halves = ([*coordinates(shape), literal(half, DataType.int32)] for half in range(2))
    return [_view(translator, x, shape, where) for where in halves]


@rule("tt.cat")
def _concatenate(
    translator: Translator, operation: Operation, first: Value, second: Value
) -> Value:
    shape, count = operation.type.shape, first.shape[0]
    along, *others = coordinates(shape)
    parts = (_view(translator, x, shape, [along & count - 1, *others]) for x in (first, second))
    return selected(along < count, *parts)


@rule("tt.gather")
def _gather(translator: Translator, operation: Operation, x: Value, index: Value) -> Value:
    axis, where = int(operation.attribute("axis")), list(coordinates(index.shape))
    where[axis] = index.expr.to(DataType.int32) & x.shape[axis] - 1
    return seen_at(translator.kept(x), index.shape, where)
