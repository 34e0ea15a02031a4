"""Attention that needs a gradient, as one op forward and one backward, with no scores stored."""

from __future__ import annotations

import torch
from torch import Tensor

from phisdk.torch import _private

aten = torch.ops.aten
_spelled_out = _private.kernel_for(aten.scaled_dot_product_attention.default, _private.IMPLICIT)


def _can_fuse(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    if not all(x.ndim == 4 and x.numel() and x.dtype is query.dtype for x in (query, key, value)):
        return False
    heads_match = enable_gqa or query.shape[1] == key.shape[1]
    return heads_match and len(query) == len(key) and key.shape[:3] == value.shape[:3]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As on the CPU, a second derivative needs `sdpa_kernel(SDPBackend.MATH)`."""
    plain = not dropout and (mask is None or not (mask.requires_grad or is_causal))
    if plain and _private.may_fuse_attention() and _can_fuse(query, key, value, enable_gqa):
        return _private.fused_attention(query, key, value, mask, 0.0, is_causal, scale=scale)[0]
    options = {"scale": scale, "enable_gqa": enable_gqa}
    return _spelled_out(query, key, value, mask, dropout, is_causal, **options)


WITH_GRADIENT = {aten.scaled_dot_product_attention.default: attention}
