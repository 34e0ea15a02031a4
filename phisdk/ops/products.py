"""Matrix products."""

from __future__ import annotations

import math

from phisdk.core.dtype import promote_types
from phisdk.core.shapes import broadcast_shapes, broadcast_strides
from phisdk.core.tensor import Tensor
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.entry import op
from phisdk.dispatch.op import Result
from phisdk.dispatch.params import Input
from phisdk.dispatch.samples import Sample
from phisdk.ops._declare import NUMERIC, require, require_kind
from phisdk.ops.arithmetic import add


@op(
    primitive=True,
    extras=("bias",),
    weights=("b", "bias"),
    samples=[
        Sample((5, 7), (7, 3)),
        Sample((33, 67), (67, 35), (35,)),
        Sample((1, 40), (40, 19)),
        Sample((2, 3, 4, 5), (3, 5, 6)),
        Sample((2, 4, 5), (5, 6), (4, 6)),
        Sample((7,), (7,)),
    ],
)
def matmul(a: Input, b: Input, bias: Input | None = None) -> Result:
    """a @ b + bias. Narrow floats accumulate in float32.

    A kernel sees (..., M, K) and (..., K, N) with equal batch dimensions, and a bias of (N,).
    """
    require(a.ndim and b.ndim, "both arguments need at least one dimension")
    inner = b.shape[-min(2, b.ndim)]
    require(
        a.shape[-1] == inner, f"shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied"
    )
    columns = b.shape[-1:] if b.ndim > 1 else ()
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns)
    dtype = promote_types(a.dtype, b.dtype)
    if bias:
        broadcast_strides(bias.shape, bias.strides, shape)
        dtype = promote_types(dtype, bias.dtype)
    return Result(shape, require_kind(dtype, NUMERIC))


@matmul.op.decomposed
def _add_bias_after(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
    return add(matmul(a, b), bias)


def _has_odd_bias(ctx: KernelContext) -> bool:
    _, b, bias = ctx.inputs
    return bool(bias and (b.ndim < 2 or bias.shape != b.shape[-1:]))


def _has_odd_batch(ctx: KernelContext) -> bool:
    a, b, _ = ctx.inputs
    return min(a.ndim, b.ndim) < 2 or a.shape[:-2] != b.shape[:-2]


matmul.op.rewrite(_has_odd_bias)(_add_bias_after)


@matmul.op.rewrite(_has_odd_batch)
def _align_batches(ctx: KernelContext, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    a, b = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    if b.ndim == 2:
        a = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
    else:
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = a.expand(*batch, *a.shape[-2:]), b.expand(*batch, *b.shape[-2:])
    return matmul(a, b, bias).reshape(ctx.outputs[0].shape)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias."""
    return matmul(x, weight.mT, bias)


def dot(a: Tensor, b: Tensor) -> Tensor:
    require(a.ndim == b.ndim == 1, f"dot takes two vectors, not {a.meta} and {b.meta}")
    return matmul(a, b)
