"""Matrix products."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..gated import plan_gated_backward
from ..matmul import plan_matmul, tf32_allowed
from ._running import run, tracked


def _product(a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    batch = a.shape[:-2] if b.ndim == 2 else torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    out = a.new_empty(*batch, a.shape[-2], b.shape[-1])
    run(plan_matmul, out, a, b, bias, activation=activation, tf32=tf32_allowed())
    return out


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None
    ) -> Tensor:
        ctx.save_for_backward(a, b, bias)
        ctx.activation = activation
        return _product(a, b, bias, activation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        a, b, bias = ctx.saved_tensors
        if ctx.activation:  # recomputed, so that forward stores nothing but its result
            inner = _product(a, b, bias, None)
            run(plan_gated_backward, inner, None, dy, inner, None, activation=ctx.activation)
            dy = inner
        da = db = dbias = None
        if ctx.needs_input_grad[0]:
            da = _product(dy, b.mT, None, None).sum_to_size(a.shape)
        if ctx.needs_input_grad[1] and b.ndim == 2:
            db = _product(a.flatten(end_dim=-2).T, dy.flatten(end_dim=-2), None, None)
        elif ctx.needs_input_grad[1]:
            db = _product(a.mT, dy, None, None).sum_to_size(b.shape)
        if ctx.needs_input_grad[2]:
            dbias = dy.sum_to_size(bias.shape)
        return da, db, dbias, None


def matmul(
    a: Tensor, b: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    """`activation(torch.matmul(a, b) + bias)` in one kernel."""
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError("matmul needs tensors with at least one dimension")
    if b.ndim == 1:
        return matmul(a, b[:, None], bias if bias is None else bias[..., None], activation)[..., 0]
    if a.ndim == 1:
        rowed = bias if bias is None or bias.ndim < 2 else bias[..., None, :]
        return matmul(a[None], b, rowed, activation)[..., 0, :]
    return (_Matmul.apply if tracked(a, b, bias) else _product)(a, b, bias, activation)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    return matmul(x, weight.t(), bias, activation)
