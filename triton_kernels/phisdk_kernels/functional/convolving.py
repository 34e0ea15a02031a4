"""Convolution."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..convolution import Window, plan_conv2d, plan_conv2d_weight_gradient
from ..matmul import tf32_allowed
from ._running import run, tracked


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
    shape = len(x), len(weight), *window.output_size(x.shape[2:], weight.shape[2:])
    out = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    run(plan_conv2d, out, x, weight, bias, window=window, tf32=tf32_allowed())
    return out


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.window = window
        return _convolve(x, weight, bias, window)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        options = {"window": ctx.window, "tf32": tf32_allowed()}
        dx = dweight = None
        if ctx.needs_input_grad[0]:
            dx = torch.empty_like(x)
            run(plan_conv2d, dx, dy, weight, None, transposed=True, **options)
        if ctx.needs_input_grad[1]:
            dweight = torch.empty_like(weight)
            run(plan_conv2d_weight_gradient, dweight, dy, x, **options)
        return dx, dweight, dy.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None, None


def _pair(value: int | Sequence[int]) -> tuple[int, int]:
    down, across = (value, value) if isinstance(value, int) else value
    return down, across


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    """As torch's on a batch. The result is channels-last, as the inputs should be for speed."""
    if x.ndim != 4 or weight.ndim != 4:
        raise ValueError(f"conv2d takes four dimensions, not {x.ndim} and {weight.ndim}")
    window = Window(_pair(stride), _pair(padding), _pair(dilation), groups)
    return (_Convolution.apply if tracked(x, weight, bias) else _convolve)(x, weight, bias, window)
