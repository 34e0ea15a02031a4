"""Attention and rotary embedding."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from ..attention import heads_fit, plan_attention, plan_attention_backward
from ..launch import Spec
from ..matmul import tf32_allowed
from ..rotary import plan_rotary
from ._running import run, tracked


def _attend(
    options: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, *rest: Tensor | None
) -> Tensor:
    same = q.shape[-1:] == v.shape[-1:]  # then keep q's layout, and merging the heads is free
    out = torch.empty_like(q) if same else q.new_empty(*q.shape[:-1], v.shape[-1])
    run(plan_attention, out, q, k, v, *rest, **options)
    return out


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: dict[str, Any], *inputs: Any) -> Tensor:
        out = _attend(options, *inputs)
        ctx.save_for_backward(out, *inputs)
        ctx.options = options
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        _, q, k, v, mask, _, _ = saved = ctx.saved_tensors
        dq, dk, dv = (x.new_empty(*q.shape[:-3], *x.shape[-3:]) for x in (q, k, v))
        dmask = mask.new_empty(*q.shape[:-1], k.shape[-2]) if ctx.needs_input_grad[4] else None
        run(plan_attention_backward, dq, dk, dv, dmask, dout, *saved, **ctx.options)
        return None, dq, dk, dv, dmask, None, None  # autograd sums over what was broadcast


def _fit(operands: Sequence[Tensor]) -> bool:
    return heads_fit(*[Spec.of(x) for x in operands])


def _attention(causal: bool, scale: float | None, *inputs: Any) -> Tensor:
    """Wide heads that the kernels refuse for their alignment are padded to whole words."""
    q, _, v = operands = inputs[:3]
    if all(x.ndim for x in operands) and not _fit(operands):
        padded = [pad(x, (0, -x.shape[-1] % 8)).contiguous() for x in operands]
        if q.shape[-1] == operands[1].shape[-1] and _fit(padded):
            scale = q.shape[-1] ** -0.5 if scale is None else scale
            return _attention(causal, scale, *padded, *inputs[3:])[..., : v.shape[-1]]
    options = {"causal": causal, "scale": scale, "tf32": tf32_allowed()}
    return (_Attention.apply if tracked(*inputs) else _attend)(options, *inputs)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """As scaled_dot_product_attention with `enable_gqa`, on (..., heads, length, width)."""
    return _attention(causal, scale, q, k, v, mask, None, None)


def _offsets(offsets: Sequence[int], packed: Tensor) -> Tensor:
    rising = all(a <= b for a, b in itertools.pairwise(offsets))
    if not (len(offsets) and rising and offsets[0] == 0 and offsets[-1] == len(packed)):
        raise ValueError(f"offsets must rise from 0 to {len(packed)}, which {offsets} do not")
    return torch.as_tensor(offsets, device=packed.device).contiguous()


def ragged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Sequence[int],
    key_offsets: Sequence[int] | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """On (tokens, heads, width), where sequence s is the tokens offsets[s] to offsets[s + 1]."""
    bounds = _offsets(offsets, q), _offsets(offsets if key_offsets is None else key_offsets, k)
    by_head = (x.transpose(0, 1) for x in (q, k, v))
    return _attention(causal, scale, *by_head, None, *bounds).transpose(0, 1)


def _rotate(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, inverse: bool = False
) -> Tensor:
    out = torch.empty_like(x)
    run(plan_rotary, out, x, cos, sin, interleaved=interleaved, inverse=inverse)
    return out


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved = interleaved
        return _rotate(x, cos, sin, interleaved)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotate(dy, cos, sin, ctx.interleaved, inverse=True), None, None, None


def rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """The tables hold one angle for each pair of the last axis."""
    if tracked(cos, sin):
        raise ValueError("rotary gives no gradient for cos and sin; detach them")
    return (_Rotary.apply if tracked(x) else _rotate)(x, cos, sin, interleaved)
