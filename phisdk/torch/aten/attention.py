"""Scaled dot-product attention."""

from __future__ import annotations

from phisdk import ops
from phisdk.core.dtype import DataType
from phisdk.core.tensor import Tensor
from phisdk.ops._declare import require
from phisdk.torch.aten._arguments import same_dtype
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
    return ops.scaled_dot_product_attention(query, key, value, attn_mask, is_causal, scale, enable_gqa)
