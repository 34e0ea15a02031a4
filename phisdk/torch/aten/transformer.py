"""The fused ops that `nn.Transformer` and its parts call when no gradient is needed."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from phisdk.ops._declare import require
from phisdk.torch.aten._padded import Padded, filled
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
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == 1 and mask.ndim == 2 else mask).bool()
    weights = None
    if need_weights:
        scores = q @ k.mT / math.sqrt(width // heads)
        weights = (scores if mask is None else scores.masked_fill(mask, -math.inf)).softmax(-1)
        mixed, weights = weights @ v, weights.mean(1) if average_weights else weights
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, None if mask is None else ~mask)
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


@decomposes("_transformer_encoder_layer_fwd")
def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    if isinstance(x, Padded):
        dense = encoder_layer(x.dense(), width, heads, *rest[:15], x.padding, 1)
        return Padded.of(dense, x.padding)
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


def _padding(mask: Tensor) -> Tensor:
    """Past the end of each sequence, if those positions that `mask` keeps came first."""
    return torch.arange(mask.shape[1], device=mask.device) >= mask.sum(1, keepdim=True)


def _check_mask(x: Tensor, mask: Tensor) -> None:
    fits = x.ndim == 3 and mask.dtype is torch.bool and mask.shape == x.shape[:2]
    require(fits, f"expected a bool mask of shape {list(x.shape[:2])} for a batch of sequences")


@decomposes("_nested_tensor_from_mask_left_aligned")
def is_left_aligned(x: Tensor, mask: Tensor) -> bool:
    _check_mask(x, mask)
    return torch.equal(~mask, _padding(mask))


@decomposes("_nested_tensor_from_mask")
def nest(x: Tensor, mask: Tensor, mask_check: bool = True) -> Tensor:
    _check_mask(x, mask)
    require(
        not mask_check or is_left_aligned(x, mask), "the mask must be left-aligned, without gaps"
    )
    padding = _padding(mask)
    # The padding may hold anything, and NaN would pass through a mask.
    return Padded.of(x.masked_fill(padding[..., None], 0), padding)


@decomposes("to_padded_tensor")
def unnest(x: Tensor, value: float, shape: Any = None) -> Tensor:
    require(isinstance(x, Padded), "to_padded_tensor takes a nested tensor")
    return filled(x, value)
