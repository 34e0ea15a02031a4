"""Gated activations."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..gated import plan_gated, plan_gated_backward
from ._running import run, tracked


def _gate(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    out = torch.empty_like(gate, dtype=torch.promote_types(gate.dtype, up.dtype))
    run(plan_gated, out, gate, up, activation=activation)
    return out


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return _gate(gate, up, activation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        dgate, dup = torch.empty_like(gate), torch.empty_like(up)
        run(plan_gated_backward, dgate, dup, dy, gate, up, activation=ctx.activation)
        return dgate, dup, None


def gated(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    """`activation(gate) * up`: SwiGLU by default."""
    return (_Gated.apply if tracked(gate, up) else _gate)(gate, up, activation)
