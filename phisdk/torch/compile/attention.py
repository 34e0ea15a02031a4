"""Keeps attention one op through autograd, which would spell it out or pick a vendor's kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from phisdk import ops
from phisdk.core.shapes import Shape
from phisdk.torch.compile import _private
from phisdk.torch.compile.expectations import memory_order_of
from phisdk.torch.compile.memory import Memory


@torch.library.custom_op("phisdk::attention", mutates_args=())
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    gqa: bool,
) -> Tensor:
    attended = scaled_dot_product_attention(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=gqa)
    return attended.contiguous()


@torch.library.custom_op("phisdk::attention_backward", mutates_args=())
def _backward(
    grad: Tensor,
    attended: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    gqa: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    raise NotImplementedError("this op exists only inside programs that phisdk compiles")


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output, *inputs[:4])
    ctx.options = inputs[4:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(grad, *ctx.saved_tensors, *ctx.options), None, None, None, None


_attention.register_fake(lambda q, k, v, *_: q.new_empty((*q.shape[:-1], v.shape[-1])))
_backward.register_fake(lambda _, __, *rest: tuple(x.new_empty(x.shape) for x in rest[:3]))
_attention.register_autograd(_differentiate, setup_context=_save)

LOWERINGS: dict[Any, Callable[..., Any]] = {
    torch.ops.phisdk.attention.default: ops.scaled_dot_product_attention,
    torch.ops.phisdk.attention_backward.default: ops.attention_backward,
}


def keep_whole(module: torch.fx.GraphModule, memory: Memory) -> None:
    for node in module.graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        traced = node.meta["example_value"]
        if memory.holds(traced) and (order := memory_order_of(traced)):
            node.target = whole_attention
            node.kwargs = {**node.kwargs, "order": order, "dtype": traced.dtype}
    module.recompile()


def whole_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    order: Shape,
    dtype: torch.dtype,
) -> Tensor:
    """`order` and `dtype` are those of PyTorch's own result, under autocast too."""
    operands, batch = (query, key, value), -3 if enable_gqa else -2
    same_batch = query.shape[:batch] == key.shape[:batch] == value.shape[:batch]
    same_heads = key.shape[:-1] == value.shape[:-1]
    learnt_mask = attn_mask is not None and attn_mask.requires_grad
    transformed = _private.under_transform()
    if dropout_p or learnt_mask or transformed or not (same_batch and same_heads):
        return scaled_dot_product_attention(
            *operands, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if attn_mask is not None and torch.is_autocast_enabled(query.device.type):
        # Autocast rounds a mask too, which turns the lowest float32 into -inf.
        is_cast = attn_mask.is_floating_point() and attn_mask.dtype is not torch.float64
        attn_mask = attn_mask.to(dtype) if is_cast else attn_mask
    attended = _attention(*(x.to(dtype) for x in operands), attn_mask, is_causal, scale, enable_gqa)
    # Always a copy: the caller may write to the result, and the backward pass needs the original.
    laid_out = attended.permute(order).clone(memory_format=torch.contiguous_format)
    return laid_out.permute([order.index(d) for d in sorted(order)])
