"""Reductions over any set of dimensions. No `dim` means all of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from phisdk.core.dtype import DataType, Kind
from phisdk.core.errors import OutOfRangeError
from phisdk.core.tensor import Tensor
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.op import Result
from phisdk.dispatch.params import Dims, Input
from phisdk.dispatch.samples import Data, Sample
from phisdk.ops import scalar as s
from phisdk.ops._declare import FLOAT, INEXACT, REAL, Declarer, as_float, formula_op, require_kind
from phisdk.ops.arithmetic import mul
from phisdk.ops.scalar import Expr

_BOOL = DataType.bool


def _samples(low: float = -4, high: float = 4) -> list[Sample]:
    cases: list[tuple[Any, ...]] = [
        ((3, 20), 1), ((5, 3, 4), (0, 2), True), ((67, 3), 0), ((1031,), None), ((), None),
    ]  # fmt: skip
    return [Sample(Data(shape, low, high), *rest) for shape, *rest in cases]


def _reduction(body: Callable[..., Any], **options: Any) -> Declarer:
    defaults = {"flat": ("out0", "out1"), "resolved": ("dtype",), "samples": _samples()}
    return formula_op(body, lambda ctx: ctx.attrs["dim"], **defaults | options)


def _reduced(x: Input, dim: Any, keepdim: bool, dtype: DataType, key: Any = None) -> Result:
    sizes = [1 if d in dim else n for d, n in enumerate(x.shape) if keepdim or d not in dim]
    return Result(tuple(sizes), dtype, None, key)


def _ordered(x: Input, dim: Any, keepdim: bool, dtype: DataType) -> Result:
    for axis in dim:
        if not x.shape[axis]:
            raise OutOfRangeError(f"Expected reduction dim {axis} to have non-zero size")
    return _reduced(x, dim, keepdim, dtype, require_kind(x.dtype, REAL))


def _accumulated_dtype(x: Input, dtype: DataType | None) -> DataType:
    return dtype or (x.dtype if x.dtype.kind >= Kind.FLOAT else DataType.int64)


def _count(ctx: KernelContext) -> Expr:
    return s.size(ctx.attrs["dim"]).to(ctx.dtype.compute.real)


@_reduction(lambda ctx, x: s.sum(x.to(ctx.dtype)), primitive=True)
def sum(
    x: Input, dim: Dims | None = None, keepdim: bool = False, *, dtype: DataType | None = None
) -> Result:
    """The sum. Integers add up in int64, and narrow floats in float32."""
    return _reduced(x, dim, keepdim, _accumulated_dtype(x, dtype))


@_reduction(lambda ctx, x: s.prod(x.to(ctx.dtype)), samples=_samples(0.9, 1.1))
def prod(
    x: Input, dim: Dims | None = None, keepdim: bool = False, *, dtype: DataType | None = None
) -> Result:
    """The product."""
    return _reduced(x, dim, keepdim, _accumulated_dtype(x, dtype))


@prod.op.decomposed
def _prod(ctx: KernelContext, x: Tensor) -> Tensor:
    axes, (out,) = ctx.attrs["dim"], ctx.outputs
    others = [dim for dim in range(x.ndim) if dim not in axes]
    rows = x.astype(ctx.dtype).astype(ctx.dtype.compute).permute(*others, *axes)
    rows, leftovers = rows.reshape(out.numel, -1), []
    while (length := rows.shape[1]) > 1:
        leftovers += [rows[:, -1:]] * (length % 2)
        rows = mul(rows[:, : length // 2], rows[:, length // 2 : length // 2 * 2])
    return math.prod(leftovers, start=rows).reshape(out.shape)


@_reduction(lambda ctx, x: s.sum(x.to(ctx.dtype)) / _count(ctx))
def mean(
    x: Input, dim: Dims | None = None, keepdim: bool = False, *, dtype: DataType | None = None
) -> Result:
    """The mean; NaN over no elements."""
    return _reduced(x, dim, keepdim, require_kind(dtype or x.dtype, INEXACT))


@_reduction(lambda ctx, x: s.amax(x), primitive=True)
def amax(x: Input, dim: Dims | None = None, keepdim: bool = False) -> Result:
    """The largest value, or NaN if there is one."""
    return _ordered(x, dim, keepdim, x.dtype)


@_reduction(lambda ctx, x: s.amin(x))
def amin(x: Input, dim: Dims | None = None, keepdim: bool = False) -> Result:
    """The smallest value, or NaN if there is one."""
    return _ordered(x, dim, keepdim, x.dtype)


def _position(ctx: KernelContext, x: Expr, best: Expr) -> Expr:
    matches = x.eq(best) | s.isnan(x) if x.dtype.is_float else x.eq(best)
    return s.amin(s.where(matches, s.index(ctx.attrs["dim"]), s.size(ctx.attrs["dim"])))


@_reduction(lambda ctx, x: _position(ctx, x, s.amax(x)))
def argmax(x: Input, dim: Dims | None = None, keepdim: bool = False) -> Result:
    """The first position of the largest value, or of NaN."""
    return _ordered(x, dim, keepdim, DataType.int64)


@_reduction(lambda ctx, x: _position(ctx, x, s.amin(x)))
def argmin(x: Input, dim: Dims | None = None, keepdim: bool = False) -> Result:
    """The first position of the smallest value, or of NaN."""
    return _ordered(x, dim, keepdim, DataType.int64)


def max(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The largest value; along a `dim`, the values and their positions."""
    return amax(x) if dim is None else (amax(x, dim, keepdim), argmax(x, dim, keepdim))


def min(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The smallest value; along a `dim`, the values and their positions."""
    return amin(x) if dim is None else (amin(x, dim, keepdim), argmin(x, dim, keepdim))


@_reduction(lambda ctx, x: s.amax(x.to(_BOOL)))
def any(x: Input, dim: Dims | None = None, keepdim: bool = False) -> Result:
    """Whether some element is non-zero."""
    return _reduced(x, dim, keepdim, _BOOL, x.dtype)


@_reduction(lambda ctx, x: s.amin(x.to(_BOOL)))
def all(x: Input, dim: Dims | None = None, keepdim: bool = False) -> Result:
    """Whether every element is non-zero."""
    return _reduced(x, dim, keepdim, _BOOL, x.dtype)


def _var_mean(ctx: KernelContext, x: Expr) -> tuple[Expr, Expr]:
    average = s.sum(x) / _count(ctx)
    freedom = s.maximum(_count(ctx) - ctx.attrs["correction"], 0)
    return s.sum((x - average) * (x - average)) / freedom, average


def _spread(x: Input, dim: Any, keepdim: bool) -> Result:
    return _reduced(x, dim, keepdim, require_kind(x.dtype, FLOAT))


@_reduction(_var_mean)
def var(x: Input, dim: Dims | None = None, keepdim: bool = False, correction: float = 1) -> Result:
    """The variance, with `correction` fewer degrees of freedom than elements."""
    return _spread(x, dim, keepdim)


@_reduction(lambda ctx, x: s.sqrt(_var_mean(ctx, x)[0]))
def std(x: Input, dim: Dims | None = None, keepdim: bool = False, correction: float = 1) -> Result:
    """The standard deviation."""
    return _spread(x, dim, keepdim)


@_reduction(_var_mean, output_count=2)
def var_mean(
    x: Input, dim: Dims | None = None, keepdim: bool = False, correction: float = 1
) -> list[Result]:
    """The variance and the mean."""
    return [_spread(x, dim, keepdim)] * 2


def _logsumexp(ctx: KernelContext, x: Expr) -> Expr:
    x = x.to(ctx.dtype)
    peak = s.where(s.isinf(s.amax(x)), 0, s.amax(x))
    return s.log(s.sum(s.exp(x - peak))) + peak


@_reduction(_logsumexp)
def logsumexp(x: Input, dim: Dims | None = None, keepdim: bool = False) -> Result:
    """log(sum(exp(x))), without overflow."""
    return _reduced(x, dim, keepdim, require_kind(as_float(x.dtype), FLOAT))


def _norm(ctx: KernelContext, x: Expr) -> Expr:
    order, size = ctx.attrs["ord"], abs(x)
    if math.isinf(order):
        return s.amax(size) if order > 0 else s.amin(size)
    if order in (0, 1):
        return s.sum(size if order else size.ne(0).to(size.dtype))
    if order == 2:
        return s.sqrt(s.sum(size * size))
    return s.pow(s.sum(s.pow(size, order)), 1 / order)


@_reduction(
    _norm,
    samples=[Sample((3, 67), order, 1) for order in (0.0, 1.0, 2.0, 3.0, math.inf)],
)
def vector_norm(x: Input, ord: float = 2, dim: Dims | None = None, keepdim: bool = False) -> Result:
    """The `ord`-norm."""
    return _reduced(x, dim, keepdim, require_kind(x.dtype, INEXACT).real, x.dtype)
