"""Attention."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from phisdk.core.dtype import DataType, Kind
from phisdk.core.meta import result_type
from phisdk.core.shapes import Shape, broadcast_shapes, broadcast_strides
from phisdk.core.tensor import Tensor
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.entry import op
from phisdk.dispatch.op import Result
from phisdk.dispatch.params import Input
from phisdk.dispatch.samples import Data, Sample
from phisdk.ops import scalar as s
from phisdk.ops._declare import FLOAT, require, require_kind
from phisdk.ops.fusion import fused
from phisdk.ops.products import matmul
from phisdk.ops.scalar import Expr


def _sample(query: tuple[int, ...], key: tuple[int, ...], **options: object) -> Sample:
    return Sample(Data(query, -1, 1), Data(key, -1, 1), Data(key, -1, 1), **options)


@op(
    fixed={"attn_mask": None},
    resolved=("enable_gqa",),
    samples=[
        _sample((2, 3, 5, 16), (2, 3, 67, 16)),
        _sample((1, 2, 19, 8), (1, 2, 19, 8), is_causal=True, scale=0.5),
        _sample((2, 4, 1, 16), (2, 2, 9, 16), enable_gqa=True),
        _sample((2, 2, 9, 8), (2, 2, 3, 8), attn_mask=Data((2, 1, 9, 3), dtype=DataType.bool)),
        _sample((3, 5, 8), (3, 7, 8), attn_mask=(5, 7)),
    ],
)
def scaled_dot_product_attention(
    query: Input,
    key: Input,
    value: Input,
    attn_mask: Input | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    as_written: bool = False,
) -> Result:
    """softmax(query @ key.mT * scale + mask) @ value, on (..., heads, length, width) tensors.

    A bool mask says what may be attended to, and a row with nothing to attend to gives zeros.
    With `enable_gqa`, consecutive query heads share each key head.
    `as_written` is `masked_fill` and a plain softmax: a bool mask replaces even a NaN score, and a
    row of nothing but -inf gives NaN.
    """
    operands = (query, key, value)
    require(min(t.ndim for t in operands) >= 2 + enable_gqa, "an input has too few dimensions")
    require(
        query.shape[-1] == key.shape[-1] and key.shape[-2] == value.shape[-2],
        f"query, key and value do not fit: {query.shape}, {key.shape} and {value.shape}",
    )
    if enable_gqa:
        heads, shared = query.shape[-3], key.shape[-3]
        divides = shared and shared == value.shape[-3] and heads % shared == 0
        require(divides, f"{heads} query heads cannot share {shared} key and value heads")
        batch = (*broadcast_shapes(*(t.shape[:-3] for t in operands)), heads)
    else:
        batch = broadcast_shapes(*(t.shape[:-2] for t in operands))
    if attn_mask:
        require_kind(attn_mask.dtype, [Kind.BOOL, Kind.FLOAT], "the mask")
        scores = (*batch, query.shape[-2], key.shape[-2])
        broadcast_strides(attn_mask.shape, attn_mask.strides, scores)
    dtype = require_kind(result_type(operands), FLOAT)
    return Result((*batch, query.shape[-2], value.shape[-1]), dtype)


@dataclass(frozen=True)
class _Weights:
    """The body of a `fused` op from scores of rank `rank` to probabilities."""

    rank: int
    is_causal: bool
    as_written: bool

    def __call__(self, scores: Expr, scale: Expr, mask: Expr | None = None) -> Expr:
        scores = scores * scale
        if mask is not None:
            is_bool = mask.dtype is DataType.bool
            scores = s.where(mask, scores, -math.inf) if is_bool else scores + mask.to(scores.dtype)
        if self.is_causal:
            visible = s.index((self.rank - 1,)) <= s.index((self.rank - 2,))
            scores = s.where(visible, scores, -math.inf)
        hidden = s.const(False) if self.as_written else s.amax(scores).eq(-math.inf)
        weight = s.exp(scores - s.where(hidden, 0, s.amax(scores)))
        return weight / s.where(hidden, 1, s.sum(weight))


class _Heads:
    """The steps that attention and its backward pass share, in the dtype of their arithmetic."""

    def __init__(self, ctx: KernelContext, shape: Shape, *operands: Tensor) -> None:
        q, self.k, self.v = (t.astype(ctx.dtype.compute) for t in operands)
        self.queries = self.rows = shape[:-1]
        if ctx.attrs["enable_gqa"]:
            # The query heads that share a key head become more rows, so keys are never repeated.
            shared = self.k.shape[-3]
            self.rows = (*shape[:-3], shared, shape[-3] // shared * shape[-2])
        self.q = self.grouped(q.expand(*self.queries, q.shape[-1]))
        scale = ctx.attrs["scale"]
        self.scale = 1 / math.sqrt(q.shape[-1] or 1) if scale is None else scale
        self.body = _Weights(len(shape), ctx.attrs["is_causal"], ctx.attrs.get("as_written", False))

    def grouped(self, x: Tensor) -> Tensor:
        return x.reshape(*self.rows, x.shape[-1])

    def ungrouped(self, x: Tensor) -> Tensor:
        return x.reshape(*self.queries, x.shape[-1])

    def weights(self, mask: Tensor | None) -> Tensor:
        scores = self.ungrouped(matmul(self.q, self.k.mT))
        masks = [] if mask is None else [mask]
        return self.grouped(fused(self.body, scores, self.scale, *masks, axes=(-1,)))


@scaled_dot_product_attention.op.decomposed
def _attention(ctx: KernelContext, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    heads = _Heads(ctx, ctx.outputs[0].shape, q, k, v)
    return heads.ungrouped(matmul(heads.weights(mask), heads.v))


def _backward_sample(query: Shape, key: Shape, **options: object) -> Sample:
    # With values that are all alike, the forward result is known: those same values.
    grad, alike = Data(query, -1, 1), (0.5, 0.5)
    operands = Data(query, -1, 1), Data(key, -1, 1), Data(key, *alike)
    return Sample(grad, Data(query, *alike), *operands, **options)


@op(
    output_count=3,
    fixed={"attn_mask": None},
    resolved=("enable_gqa",),
    samples=[
        _backward_sample((2, 3, 5, 16), (2, 3, 19, 16), attn_mask=(5, 19)),
        _backward_sample((1, 4, 9, 8), (1, 2, 9, 8), is_causal=True, enable_gqa=True),
    ],
)
def attention_backward(
    grad: Input,
    attended: Input,
    query: Input,
    key: Input,
    value: Input,
    attn_mask: Input | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> list[Result]:
    """The gradients of query, key and value, where `attended` is the forward result.

    All have the same batch dimensions.
    """
    forward = scaled_dot_product_attention.op.declaration
    out = forward(query, key, value, attn_mask, is_causal, scale, enable_gqa)
    require(grad.shape == attended.shape == out.shape, f"expected a gradient of shape {out.shape}")
    batches = {t.shape[: -2 - enable_gqa] for t in (query, key, value)}
    require(len(batches) == 1, "query, key and value must have the same batch dimensions")
    return [Result(t.shape, out.dtype) for t in (query, key, value)]


def _scores_backward(grad: Expr, weights: Expr, scale: Expr) -> Expr:
    return weights * (grad - s.sum(grad * weights)) * scale


@attention_backward.op.decomposed
def _attention_backward(ctx: KernelContext, grad: Tensor, _: Tensor, *inputs: Tensor) -> Any:
    heads = _Heads(ctx, grad.shape, *inputs[:3])
    weights, grad = heads.weights(inputs[3]), heads.grouped(grad.astype(ctx.dtype.compute))
    scores = fused(_scores_backward, matmul(grad, heads.v.mT), weights, heads.scale, axes=(-1,))
    queries = heads.ungrouped(matmul(scores, heads.k))
    return queries, matmul(scores.mT, heads.q), matmul(weights.mT, grad)
