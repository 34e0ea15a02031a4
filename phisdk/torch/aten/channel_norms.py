"""Batch and group normalisation."""

from __future__ import annotations

from typing import Any

from phisdk import ops
from phisdk.core.dtype import DataType
from phisdk.core.tensor import Tensor
from phisdk.ops import scalar as s
from phisdk.ops._declare import require
from phisdk.ops.gradients import _affine_gradients, _input_gradient
from phisdk.ops.scalar import Expr
from phisdk.torch.aten._arguments import finished, floats_only, suggested_layout
from phisdk.torch.aten._table import decline_unless, lowers
from phisdk.torch.aten.normalization import Parameter, masked, statistics_dtype


@lowers("native_batch_norm _native_batch_norm_legit")
def batch_norm(
    x: Tensor,
    weight: Parameter,
    bias: Parameter,
    mean: Parameter,
    var: Parameter,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    dtype = statistics_dtype(x, weight, bias, mean, var)
    if training:
        require(x.numel, f"a batch must have at least one element, unlike {x.meta}")
        out, *saved = ops.batch_norm_training(x, mean, var, weight, bias, momentum, eps)
        saved = [t.astype(dtype) for t in saved]
    else:
        out = ops.batch_norm_inference(x, mean, var, weight, bias, eps)
        saved = [ops.empty((0,), dtype, x.place) for _ in range(2)]
    return out.contiguous(suggested_layout(x)), *saved


@lowers("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(x: Tensor, weight: Parameter, bias: Parameter, *rest: Any) -> Any:
    return batch_norm(x, weight, bias, None, None, *rest)


@lowers("_native_batch_norm_legit_no_training")
def batch_norm_inference(x: Tensor, *rest: Any) -> Any:
    weight, bias, mean, var, momentum, eps = rest
    return batch_norm(x, weight, bias, mean, var, False, momentum, eps)


@lowers("_native_batch_norm_legit_functional")
def batch_norm_functional(x: Tensor, weight: Parameter, bias: Parameter, *rest: Any) -> Any:
    mean, var = map(ops.copy, rest[:2])
    return *batch_norm(x, weight, bias, mean, var, *rest[2:]), mean, var


def _with_reserve(results: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """These forms also return scratch memory for a vendor's backward pass."""
    return *results[:3], ops.empty((0,), DataType.uint8, results[0].place), *results[3:]


lowers("_batch_norm_no_update")(lambda *args: _with_reserve(batch_norm_inference(*args)))
for _name, _form in (("", batch_norm), ("_functional", batch_norm_functional)):
    lowers(f"_batch_norm_with_update{_name}")(
        lambda *args, form=_form: _with_reserve(form(*args[:5], True, *args[5:]))
    )


def _grouped(x: Tensor, weight: Parameter, *sizes: int) -> tuple[Tensor, Any]:
    """`x` as (batch, group, channel of the group, position), and the weight to match."""
    batch, channels, area, groups = sizes
    require(
        groups > 0 and channels % groups == 0, f"{channels} channels do not make {groups} groups"
    )
    sized = min(sizes) >= 0 and batch * channels * area == x.numel
    require(sized, f"{x.meta} is not {batch} x {channels} x {area}")
    shape = (groups, channels // groups)
    return x.reshape(batch, *shape, area), 1 if weight is None else weight.reshape(*shape, 1)


def _group_norm(x: Expr, weight: Expr, bias: Expr, count: Expr, eps: Expr) -> tuple[Expr, ...]:
    mean = s.sum(x) / count
    rstd = s.rsqrt(s.sum((x - mean) * (x - mean)) / count + eps)
    return ((x - mean) * rstd * weight + bias).to(x.dtype), mean, rstd


@lowers("native_group_norm")
def group_norm(x: Tensor, weight: Parameter, bias: Parameter, *sizes: Any) -> tuple[Tensor, ...]:
    floats_only(x)
    dtype, (rows, scale) = statistics_dtype(x, weight, bias), _grouped(x, weight, *sizes[:4])
    require(all(t is None or t.ndim == 1 for t in (weight, bias)), "a parameter is not a vector")
    decline_unless(x.numel or not len(x), "a group is empty")
    shift = 0 if bias is None else bias.reshape(*rows.shape[1:3], 1)
    count = rows.shape[2] * rows.shape[3]
    out, *saved = ops.fused(
        _group_norm, rows, scale, shift, count, sizes[4], axes=(2, 3), outputs=3
    )
    out = finished(out.reshape(x.shape), x.dtype, suggested_layout(x))
    return out, *(finished(t.reshape(rows.shape[:2]), dtype) for t in saved)


@lowers("native_group_norm_backward")
def group_norm_backward(grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, *rest: Any) -> Any:
    weight, *sizes, wanted = rest
    rows, scale = _grouped(x, weight, *sizes)
    grad, mean, rstd = grad.reshape(rows.shape), mean[..., None, None], rstd[..., None, None]
    count = rows.shape[2] * rows.shape[3]
    dx = ops.fused(_input_gradient, grad, rows, scale, rstd, count, mean, axes=(2, 3))
    sums = ops.fused(_affine_gradients, grad, rows, mean, rstd, axes=(0, 3), outputs=2)
    affine = (t.reshape(sizes[1]).astype(mean.dtype) for t in sums)
    return masked((finished(dx.reshape(x.shape), x.dtype, suggested_layout(x)), *affine), wanted)
