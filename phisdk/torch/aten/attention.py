"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

from phisdk import ops
from phisdk.core.dtype import DataType
from phisdk.core.tensor import Tensor
from phisdk.ops._declare import require
from phisdk.torch.aten._arguments import ordered_like, same_dtype, widened
from phisdk.torch.aten._table import decline_unless, lowers


@lowers("scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    same_dtype(query, key, value)
    decline_unless(not dropout_p, "dropout needs the attention weights")
    if attn_mask is not None:
        allowed = (DataType.bool, DataType.float32, query.dtype)
        require(attn_mask.dtype in allowed, "attn_mask must be bool, float32 or like the query")
    return ops.scaled_dot_product_attention(
        query, key, value, attn_mask, is_causal, scale, enable_gqa
    )


def _shares_heads(query: Tensor, key: Tensor) -> bool:
    return query.shape[-3] != key.shape[-3]


@lowers("_scaled_dot_product_fused_attention_overrideable")
def differentiable_attention(query: Tensor, key: Tensor, *rest: Any, scale: Any = None) -> Any:
    """PyTorch's hook for a fused attention with a backward pass. Ours needs nothing saved."""
    out = attention(query, key, *rest[:4], scale=scale, enable_gqa=_shares_heads(query, key))
    logsumexp = ops.empty(out.shape[:-1], DataType.float32, out.place)
    seed, offset = (ops.empty((), DataType.int64, out.place) for _ in range(2))
    return out, logsumexp, None, None, query.shape[-2], key.shape[-2], seed, offset, None


@lowers("_scaled_dot_product_fused_attention_overrideable_backward")
def attention_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *saved: Any, scale: Any = None
) -> Any:
    mask, wanted, out, *_, is_causal, _, _ = saved
    require(mask is None or not wanted[3], "fused attention gives its mask no gradient")
    options = mask, is_causal, scale, _shares_heads(query, key)
    return *ops.attention_backward(grad, out, query, key, value, *options), None


def _heads_inside(x: Tensor) -> Tensor:
    """PyTorch's CPU kernel lays its results out as (batch, length, head, ...)."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    options: dict[str, Any] = {"scale": scale, "enable_gqa": _shares_heads(query, key)}
    out = attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
    rows = widened(query).reshape(*key.shape[:2], -1, query.shape[-1])
    scores = ops.matmul(rows, widened(key).mT).reshape(*query.shape[:-1], key.shape[-2])
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if attn_mask is None else scores + attn_mask
    if is_causal:
        down, across = (ops.iota(n, scores.place) for n in scores.shape[-2:])
        scores = ops.masked_fill(scores, across > down[:, None], -math.inf)
    total = ops.logsumexp(scores, -1)
    return ordered_like(out, query), _heads_inside(ops.masked_fill(total, total == -math.inf, 0))


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_attention_backward(
    grad: Tensor, query: Tensor, key: Tensor, *saved: Any, attn_mask: Any = None, scale: Any = None
) -> tuple[Tensor, ...]:
    value, out, _, dropout_p, is_causal = saved
    decline_unless(not dropout_p, "dropout needs the attention weights")
    options = attn_mask, is_causal, scale, _shares_heads(query, key)
    return tuple(map(_heads_inside, ops.attention_backward(grad, out, query, key, value, *options)))
