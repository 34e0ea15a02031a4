"""The fused ops that `nn.Transformer` and its parts call when no gradient is needed."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from phisdk.torch.aten._table import decomposes


@decomposes("_native_multi_head_attention")
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    q, k, v = (
        F.linear(*parts).unflatten(-1, (heads, width // heads)).transpose(1, 2)
        for parts in zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    )
    scores = q @ k.mT / math.sqrt(width // heads)
    if mask is not None:
        pads_keys = mask_type == 1 and mask.ndim == 2
        scores = scores.masked_fill((mask[:, None, None] if pads_keys else mask).bool(), -math.inf)
    weights = scores.softmax(-1)
    out = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return out, (weights.mean(1) if average_weights else weights) if need_weights else None


@decomposes("_transformer_encoder_layer_fwd")
def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (use_gelu, norm_first, eps) = rest[:4], rest[4:7]
    norms, inner, outer = (rest[7:9], rest[9:11]), rest[11:13], rest[13:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        options: Any = *projections, mask, False, False, mask_type
        return multi_head_attention(x, x, x, width, heads, *options)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(x, *inner)), *outer)

    for block, affine in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), *affine, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), *affine, eps)
    return x


@decomposes("_nested_tensor_from_mask_left_aligned")
def can_nest(x: Tensor, mask: Tensor) -> bool:
    """`nn.TransformerEncoder` asks this before it makes a nested tensor, which no device holds."""
    return False
