"""Softmax and the normalisation layers."""

from __future__ import annotations

import math
from typing import Any

import torch

from phisdk import ops
from phisdk.core.dtype import DataType
from phisdk.core.tensor import Tensor
from phisdk.ops import scalar as s
from phisdk.ops._declare import require
from phisdk.ops.scalar import Expr
from phisdk.torch.aten._arguments import Sizes, data_type, floats_only, suggested_layout
from phisdk.torch.aten._table import lowers

Parameter = Tensor | None


@lowers("_softmax")
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return ops.softmax(x.astype(DataType.float32) if half_to_float else x, dim)


@lowers("_log_softmax")
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return ops.log_softmax(x.astype(DataType.float32) if half_to_float else x, dim)


def _softmax_or_zeros(x: Expr) -> Expr:
    weight = s.exp(x - s.amax(x))
    return s.where(s.amax(x).eq(-math.inf), 0, weight / s.sum(weight)).to(x.dtype)


@lowers("_safe_softmax")
def safe_softmax(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    x = x.astype(data_type(dtype) or x.dtype)
    floats_only(x)
    return ops.fused(_softmax_or_zeros, x, axes=(dim,)).expand(x.shape).contiguous()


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
def native_layer_norm(x: Tensor, shape: Sizes, weight: Parameter, bias: Parameter, eps: float) -> Any:
    statistics_dtype(x, weight, bias)
    return ops.native_layer_norm(x, shape, weight, bias, eps)


@lowers("rms_norm")
def rms_norm(x: Tensor, shape: Sizes, weight: Parameter = None, eps: float | None = None) -> Tensor:
    floats_only(x)
    eps = torch.finfo(getattr(torch, x.dtype.compute.name)).eps if eps is None else eps
    return ops.rms_norm(x, shape, weight, eps)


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
    *parameters, momentum, eps = rest
    return batch_norm(x, *(*parameters, False, momentum, eps))
