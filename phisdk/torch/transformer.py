"""The fused layers that `torch.nn`'s transformer calls for inference, out of ordinary ops."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_PADDING_MASK = 1


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    projections = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    q, k, v = (F.linear(*p).unflatten(-1, (heads, -1)).transpose(1, 2) for p in projections)
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == _PADDING_MASK else mask) == 0
    weights = None
    if need_weights:
        scores = q @ k.mT * (width // heads) ** -0.5
        weights = (scores if mask is None else scores.where(mask, -torch.inf)).softmax(-1)
        attended, weights = weights @ v, weights.mean(1) if average_weights else weights
    else:
        attended = F.scaled_dot_product_attention(q, k, v, mask)
    return F.linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def encoder_layer(x: Tensor, width: int, heads: int, *arguments: Any) -> Tensor:
    attention, (use_gelu, norm_first, eps) = arguments[:4], arguments[4:7]
    norms, feed = (arguments[7:9], arguments[9:11]), arguments[11:15]
    mask, mask_type = (*arguments[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        options = mask, False, False, mask_type
        return multi_head_attention(x, x, x, width, heads, *attention, *options)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(x, *feed[:2])), *feed[2:])

    for block, norm in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), *norm, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), *norm, eps)
    return x


KERNELS = {
    torch.ops.aten._native_multi_head_attention.default: multi_head_attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: encoder_layer,
    # Keeps a padded batch dense, since a nested tensor cannot live on the device.
    torch.ops.aten._nested_tensor_from_mask_left_aligned.default: lambda x, mask: False,
}
