"""Softmax and the normalisation layers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from phisdk import ops
from phisdk.core.dtype import DataType
from phisdk.core.tensor import Tensor
from phisdk.ops._declare import require
from phisdk.torch.aten._arguments import Sizes, data_type, floats_only, same_dtype
from phisdk.torch.aten._table import lowers

Parameter = Tensor | None


@lowers("_softmax")
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return ops.softmax(x.astype(DataType.float32) if half_to_float else x, dim)


@lowers("_log_softmax")
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return ops.log_softmax(x.astype(DataType.float32) if half_to_float else x, dim)


@lowers("_safe_softmax")
def safe_softmax(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return ops.safe_softmax(x.astype(data_type(dtype) or x.dtype), dim)


@lowers("_softmax_backward_data")
def softmax_backward(grad: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    same_dtype(grad, y)
    return ops.softmax_backward(grad, y, dim).astype(data_type(dtype))


@lowers("_log_softmax_backward_data")
def log_softmax_backward(grad: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    same_dtype(grad, y)
    return ops.log_softmax_backward(grad, y, dim).astype(data_type(dtype))


def statistics_dtype(x: Tensor, *parameters: Parameter) -> DataType:
    """The parameters' dtype, which is that of `x`, or float32 for a narrow `x`."""
    found = {t.meta.dtype for t in parameters if t is not None} or {x.dtype}
    dtype = found.pop()
    if found or dtype not in (x.dtype, x.dtype.compute):
        require(False, f"expected parameters of dtype {x.dtype}, like the input")
    return dtype


@lowers("layer_norm")
def layer_norm(
    x: Tensor,
    shape: Sizes,
    weight: Parameter = None,
    bias: Parameter = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    statistics_dtype(x, weight, bias)
    return ops.layer_norm(x, shape, weight, bias, eps)


@lowers("native_layer_norm")
def native_layer_norm(
    x: Tensor, shape: Sizes, weight: Parameter, bias: Parameter, eps: float
) -> Any:
    statistics_dtype(x, weight, bias)
    return ops.native_layer_norm(x, shape, weight, bias, eps)


def masked(results: Iterable[Tensor], wanted: Sizes) -> tuple[Tensor | None, ...]:
    return tuple(t if keep else None for t, keep in zip(results, wanted, strict=False))


@lowers("native_layer_norm_backward")
def layer_norm_backward(grad: Tensor, x: Tensor, shape: Sizes, *saved: Any) -> Any:
    mean, rstd, weight, bias, wanted = saved
    dx, dweight, dbias = ops.norm_backward(grad, x, shape, mean, rstd, weight)
    return masked((dx, dweight, dbias if bias is None else dbias.astype(bias.dtype)), wanted)


@lowers("_fused_rms_norm_backward")
def rms_norm_backward(grad: Tensor, x: Tensor, shape: Sizes, *saved: Any) -> Any:
    rstd, weight, wanted = saved
    return masked(ops.norm_backward(grad, x, shape, None, rstd, weight), wanted)


@lowers("rms_norm")
def rms_norm(x: Tensor, shape: Sizes, weight: Parameter = None, eps: float | None = None) -> Tensor:
    floats_only(x)
    eps = torch.finfo(getattr(torch, x.dtype.compute.name)).eps if eps is None else eps
    return ops.rms_norm(x, shape, weight, eps)
