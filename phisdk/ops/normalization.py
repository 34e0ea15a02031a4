"""Softmax and the normalisation layers."""

from __future__ import annotations

import math

from phisdk.core.meta import result_type
from phisdk.core.shapes import Shape
from phisdk.core.tensor import Tensor
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.entry import op
from phisdk.dispatch.op import Result
from phisdk.dispatch.params import Dim, Input, Ints
from phisdk.dispatch.samples import Data, Sample
from phisdk.ops import scalar as s
from phisdk.ops._declare import FLOAT, formula_op, refuse_float8, require, require_kind
from phisdk.ops.arithmetic import lerp
from phisdk.ops.creation import copy_, zeros
from phisdk.ops.fusion import fused
from phisdk.ops.scalar import Expr

_SOFTMAX = [Sample((3, 67), 1), Sample((5, 3, 4), 0), Sample(Data((2, 1031), 90, 110), -1)]
_NORM = [Sample((3, 67), 67, (67,)), Sample((2, 3, 4, 5), (4, 5)), Sample((2, 1031), 1031, eps=0.1)]
_LAYER_NORM = [*_NORM, Sample((2, 3, 20), 20, (20,), (20,))]


def _one_axis(ctx: KernelContext) -> Shape:
    return (ctx.attrs["dim"],)


def _softmax(ctx: KernelContext, x: Expr) -> Expr:
    weight = s.exp(x - s.amax(x))
    return weight / s.sum(weight)


def _log_softmax(ctx: KernelContext, x: Expr) -> Expr:
    shifted = x - s.amax(x)
    return shifted - s.log(s.sum(s.exp(shifted)))


@formula_op(_softmax, _one_axis, samples=_SOFTMAX)
def softmax(x: Input, dim: Dim = -1) -> Result:
    """exp(x), scaled to sum to 1 along `dim`."""
    return Result(x.shape, require_kind(x.dtype, FLOAT))


@formula_op(_log_softmax, _one_axis, samples=_SOFTMAX)
def log_softmax(x: Input, dim: Dim = -1) -> Result:
    """log(softmax(x)), without underflow."""
    return Result(x.shape, require_kind(x.dtype, FLOAT))


def _safe_softmax(ctx: KernelContext, x: Expr) -> Expr:
    return s.where(s.amax(x).eq(-math.inf), 0, _softmax(ctx, x))


@formula_op(_safe_softmax, _one_axis, samples=_SOFTMAX)
def safe_softmax(x: Input, dim: Dim = -1) -> Result:
    """`softmax`, except that a row of nothing but -inf gives zeros."""
    return Result(x.shape, require_kind(x.dtype, FLOAT))


def _trailing_axes(ctx: KernelContext) -> Shape:
    rank = ctx.inputs[0].ndim
    return tuple(range(rank - len(ctx.attrs["normalized_shape"]), rank))


def _row_mean(ctx: KernelContext, x: Expr) -> Expr:
    total = s.sum(x)
    return total / s.size(_trailing_axes(ctx)).to(total.dtype)


def _affine(x: Expr, weight: Expr | None, bias: Expr | None = None) -> Expr:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _layer_norm(ctx: KernelContext, x: Expr, weight: Expr, bias: Expr) -> tuple[Expr, ...]:
    mean = _row_mean(ctx, x)
    rstd = s.rsqrt(_row_mean(ctx, (x - mean) * (x - mean)) + ctx.attrs["eps"])
    return _affine((x - mean) * rstd, weight, bias), mean, rstd


def _rms_norm(ctx: KernelContext, x: Expr, weight: Expr | None) -> Expr:
    return _affine(x * s.rsqrt(_row_mean(ctx, x * x) + ctx.attrs["eps"]), weight)


def _normalized(x: Input, shape: Shape, *parameters: Input | None) -> Result:
    require(
        shape and x.shape[-len(shape) :] == shape,
        f"normalized_shape {list(shape)} must be the last dimensions of {list(x.shape)}",
    )
    for meta in filter(None, parameters):
        require(meta.shape == shape, f"weight and bias must have shape {shape}, not {meta.shape}")
        require_kind(meta.dtype, FLOAT, "a weight")
    require_kind(x.dtype, FLOAT)
    return Result(x.shape, x.dtype, None, result_type([x, *filter(None, parameters)]))


_ROWS = {"flat": ("weight", "bias", "out1", "out2"), "resolved": ("normalized_shape",)}


@formula_op(_layer_norm, _trailing_axes, samples=_LAYER_NORM, **_ROWS)
def layer_norm(
    x: Input,
    normalized_shape: Ints,
    weight: Input | None = None,
    bias: Input | None = None,
    eps: float = 1e-5,
) -> Result:
    """Zero mean and unit variance over the last dimensions, then `weight` and `bias`."""
    return _normalized(x, normalized_shape, weight, bias)


@formula_op(_layer_norm, _trailing_axes, output_count=3, samples=_LAYER_NORM, **_ROWS)
def native_layer_norm(
    x: Input,
    normalized_shape: Ints,
    weight: Input | None = None,
    bias: Input | None = None,
    eps: float = 1e-5,
) -> list[Result]:
    """`layer_norm`, with the mean and 1 / deviation that its backward pass needs."""
    out = _normalized(x, normalized_shape, weight, bias)
    rows = x.shape[: -len(normalized_shape)] + (1,) * len(normalized_shape)
    return [out, *[Result(rows, x.dtype.compute)] * 2]


@formula_op(_rms_norm, _trailing_axes, samples=_NORM, **_ROWS)
def rms_norm(
    x: Input, normalized_shape: Ints, weight: Input | None = None, eps: float = 1e-6
) -> Result:
    """Unit root mean square over the last dimensions, then `weight`."""
    return _normalized(x, normalized_shape, weight)


_VARIANCE = Data((3,), 0.5, 2)


@op(
    output_count=3,
    mutates=("running_mean", "running_var"),
    fixed=dict.fromkeys(["running_mean", "running_var"]),
    samples=[Sample((2, 3, 4, 5), (3,), _VARIANCE, (3,), (3,)), Sample((7, 3))],
)
def batch_norm_training(
    x: Input,
    running_mean: Input | None = None,
    running_var: Input | None = None,
    weight: Input | None = None,
    bias: Input | None = None,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> list[Result]:
    """Normalise each channel over the batch and update the running statistics in place.

    Also returns the batch's mean and 1 / deviation.
    """
    out = _per_channel(x, running_mean, running_var, weight, bias)
    return [out, *[Result(x.shape[1:2], x.dtype.compute)] * 2]


@op(samples=[Sample((2, 3, 4, 5), (3,), _VARIANCE, (3,), (3,)), Sample((7, 3), (3,), _VARIANCE)])
def batch_norm_inference(
    x: Input,
    running_mean: Input,
    running_var: Input,
    weight: Input | None = None,
    bias: Input | None = None,
    eps: float = 1e-5,
) -> Result:
    """Normalise each channel by its running statistics."""
    return _per_channel(x, running_mean, running_var, weight, bias)


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if training:
        return batch_norm_training(x, running_mean, running_var, weight, bias, momentum, eps)[0]
    return batch_norm_inference(x, running_mean, running_var, weight, bias, eps)


def _per_channel(x: Input, *parameters: Input | None) -> Result:
    require(x.ndim >= 2, f"expected a batch and a channel dimension, not shape {list(x.shape)}")
    for meta in filter(None, parameters):
        require(meta.shape == x.shape[1:2], f"expected {x.shape[1]} channels, not {meta}")
        require_kind(meta.dtype, FLOAT, "a weight or statistic")
    require_kind(x.dtype, FLOAT)
    key = refuse_float8(result_type([x, *filter(None, parameters)]))
    return Result(x.shape, x.dtype, x.like().strides, key)


def _scale_and_shift(
    mean: Expr, var: Expr, eps: Expr, weight: Expr, bias: Expr
) -> tuple[Expr, ...]:
    scale = s.rsqrt(var + eps) * weight
    return scale, bias - mean * scale


def _multiply_add(x: Expr, scale: Expr, shift: Expr) -> Expr:
    return (x * scale + shift).to(x.dtype)


@batch_norm_inference.op.decomposed
def _batch_norm_inference(
    ctx: KernelContext, x: Tensor, mean: Tensor, var: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    affine = (1 if weight is None else weight, 0 if bias is None else bias)
    folded = fused(_scale_and_shift, mean, var, ctx.attrs["eps"], *affine, outputs=2)
    return fused(_multiply_add, x, *(t.view(len(t), *(1,) * (x.ndim - 2)) for t in folded))


def _moments(x: Expr, count: Expr, eps: Expr) -> tuple[Expr, ...]:
    mean = s.sum(x) / count
    var = s.sum((x - mean) * (x - mean)) / count
    return mean, var, s.rsqrt(var + eps)


@batch_norm_training.op.decomposed
def _batch_norm_training(
    ctx: KernelContext, x: Tensor, running_mean: Tensor, running_var: Tensor, *affine: Tensor
) -> tuple[Tensor, ...]:
    if not x.numel:
        return x, *(zeros(x.shape[1], x.dtype.compute, x.place) for _ in range(2))
    axes, eps, momentum = (0, *range(2, x.ndim)), ctx.attrs["eps"], ctx.attrs["momentum"]
    count = x.numel // x.shape[1]
    mean, var, rstd = (t.reshape(-1) for t in fused(_moments, x, count, eps, axes=axes, outputs=3))
    out = batch_norm_inference(x, mean, var, *affine, eps)
    if running_mean is not None:
        copy_(running_mean, lerp(running_mean, mean, momentum))
    if running_var is not None:
        unbiased = var * (count / (count - 1) if count > 1 else math.nan)
        copy_(running_var, lerp(running_var, unbiased, momentum))
    return out, mean, rstd
