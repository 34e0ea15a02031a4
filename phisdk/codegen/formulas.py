"""Formulas for the ops that do not read each input at the position that they write.

Only generated kernels can run them, since their expressions have two more kinds of node:

| `Expr.kind` | Meaning |
|---|---|
| `position` | this position's coordinates times `value.strides`, plus `value.start` |
| `fetch` | the tensor in slot `value`, `args[0] + args[1]` elements in; 0 unless `args[2]` holds |
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from phisdk.core.dtype import DataType
from phisdk.core.errors import OutOfRangeError
from phisdk.core.meta import TensorMeta
from phisdk.core.shapes import Shape, broadcast_strides
from phisdk.dispatch.context import KernelContext
from phisdk.ir.tiles import TRUE, all_of, literal, select
from phisdk.ops import scalar as s
from phisdk.ops.scalar import Expr, Formula

MOST_PARTS = 4
"""Each part of a `cat` costs a masked load at every position, so more are copied one by one."""
_INT64 = DataType.int64
_ZERO = literal(0, _INT64)


class Position(NamedTuple):
    strides: Shape
    start: int = 0

    @property
    def node(self) -> Expr:
        return Expr("position", _INT64, (), self)


@dataclass(frozen=True)
class IndexedFormula(Formula):
    strides: Mapping[int, Shape] = field(default_factory=dict)
    """By slot, the strides over the shape of each input that does not simply broadcast to it."""


def read_strides(formula: Formula, slot: int, meta: TensorMeta) -> Shape:
    if isinstance(formula, IndexedFormula) and slot in formula.strides:
        return formula.strides[slot]
    return formula.input_strides(meta)


def formula_of(ctx: KernelContext) -> Formula | None:
    """What a generated kernel computes for a call, if one can."""
    build = INDEXED_OPS.get(ctx.op.name)
    return build(ctx) if build else ctx.formula


def _integer(value: int, rank: int) -> Expr:
    """A run-time integer, unlike a constant, so that other sizes share the kernel."""
    return Position((0,) * rank, value).node


def _coordinate(dim: int, rank: int, start: int = 0) -> Expr:
    return Position(tuple(int(d == dim) for d in range(rank)), start).node


def _fetch(
    ctx: KernelContext, slot: int, at: Position, shift: Expr = _ZERO, mask: Expr = TRUE
) -> Expr:
    return Expr("fetch", ctx.inputs[slot].dtype, (at.node, shift, mask), slot)


def _replaced(values: Shape, dim: int, value: int) -> Shape:
    return tuple(value if d == dim else old for d, old in enumerate(values))


def _picked(
    ctx: KernelContext, source: int, dim: int, strides: Shape, index: int, index_strides: Shape
) -> Formula:
    """Input `index` picks along `dim` of input `source`. Strides are over the output's shape."""
    (out,), x = ctx.outputs, ctx.inputs[source]
    size, stride = (x.shape[dim], x.strides[dim]) if x.ndim else (1, 0)
    wanted = s.load(index, ctx.inputs[index]).to(_INT64)
    inside = (wanted >= 0) & (wanted < _integer(size, out.ndim))
    safe = s.checked(
        s.where(inside, wanted, 0), inside, OutOfRangeError, "an index is out of bounds"
    )
    value = _fetch(ctx, source, Position(strides), safe * _integer(stride, out.ndim))
    return IndexedFormula(out.shape, (), (value,), {index: index_strides})


def _gather(ctx: KernelContext) -> Formula:
    (x, index), dim = ctx.inputs, ctx.attrs["dim"]
    return _picked(ctx, 0, dim, _replaced(x.strides, dim, 0), 1, index.strides)


def _index_select(ctx: KernelContext) -> Formula:
    (x, index), dim = ctx.inputs, ctx.attrs["dim"]
    spread = _replaced((0,) * x.ndim, dim, sum(index.strides))
    return _picked(ctx, 0, dim, _replaced(x.strides, dim, 0), 1, spread)


def _embedding(ctx: KernelContext) -> Formula:
    index, weight = ctx.inputs
    return _picked(ctx, 1, 0, (0,) * index.ndim + weight.strides[1:], 0, (*index.strides, 0))


def _flip(ctx: KernelContext) -> Formula:
    (x,), dims = ctx.inputs, ctx.attrs["dims"] if ctx.inputs[0].ndim else ()
    strides = tuple(-step if dim in dims else step for dim, step in enumerate(x.strides))
    start = sum((x.shape[dim] - 1) * x.strides[dim] for dim in dims)
    return Formula(x.shape, (), (_fetch(ctx, 0, Position(strides, start)),))


def _pad(ctx: KernelContext) -> Formula:
    (out,), (x, value), widths = ctx.outputs, ctx.inputs, ctx.attrs["widths"]
    conditions, start = [], 0
    for i, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        inner = _coordinate(x.ndim - i, x.ndim, -before)
        if before > 0 or after > 0:
            conditions += [inner >= 0, inner < _integer(x.shape[-i], x.ndim)]
        start -= before * x.strides[-i]
    inside = all_of(conditions)
    kept = _fetch(ctx, 0, Position(x.strides, start), mask=inside)
    return Formula(out.shape, (), (select(inside, kept, s.load(1, value).to(x.dtype)),))


def _cat(ctx: KernelContext) -> Formula | None:
    (out,), dim = ctx.outputs, ctx.attrs["dim"]
    if len(ctx.inputs) > MOST_PARTS:
        return None
    coordinate, end = _coordinate(dim, out.ndim), out.shape[dim]
    value, within = literal(0, out.dtype), TRUE
    for slot, x in reversed(list(enumerate(ctx.inputs))):
        first = end - x.shape[dim]
        before = coordinate < _integer(first, out.ndim)
        mask = all_of([within, ~before if slot else TRUE])
        part = _fetch(ctx, slot, Position(x.strides, -first * x.strides[dim]), mask=mask)
        value = part.to(out.dtype) if within is TRUE else select(within, part.to(out.dtype), value)
        end, within = first, before
    return Formula(out.shape, (), (value,))


def _product(ctx: KernelContext) -> Formula:
    """A `matmul` or a `fused_matmul`, as one sum for each element of the result."""
    (out,), (a, b, bias, *operands) = ctx.outputs, ctx.inputs
    strides = {
        0: (*a.strides[:-1], 0, a.strides[-1]),
        1: (*b.strides[:-2], 0, b.strides[-1], b.strides[-2]),
    }
    for slot, meta in enumerate((bias, *operands), 2):
        if meta:
            strides[slot] = (*broadcast_strides(meta.shape, meta.strides, out.shape), 0)
    value = s.sum(s.load(0, a).to(ctx.dtype) * s.load(1, b).to(ctx.dtype))
    if bias:
        value = value + s.load(2, bias).to(ctx.dtype)
    if body := ctx.attrs.get("body"):
        value = body(value, *(s.load(slot, meta) for slot, meta in enumerate(operands, 3)))
    return IndexedFormula((*out.shape, a.shape[-1]), (out.ndim,), (value,), strides)


INDEXED_OPS: dict[str, Callable[[KernelContext], Formula | None]] = {
    "gather": _gather,
    "index_select": _index_select,
    "embedding": _embedding,
    "flip": _flip,
    "pad": _pad,
    "cat": _cat,
    "matmul": _product,
    "fused_matmul": _product,
}
