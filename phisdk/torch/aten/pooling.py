"""Pooling and its backward passes."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from phisdk import ops
from phisdk.core.dtype import DataType
from phisdk.core.layout import DataLayout
from phisdk.core.tensor import Tensor
from phisdk.ops._declare import require
from phisdk.ops._taps import adaptive_taps
from phisdk.ops._windows import Window, peak_and_position
from phisdk.torch.aten._arguments import Sizes, finished, floats_only, suggested_layout, widened
from phisdk.torch.aten._table import decline_unless, lowers


def _like_input(result: Tensor, x: Tensor, rank: int) -> Tensor:
    """In the dtype of `x`, and in its layout if it is batched."""
    if x.ndim == rank + 2:
        return finished(result, x.dtype, suggested_layout(x))
    return finished(result, x.dtype)


def _average(rank: int, x: Tensor, size: Sizes, *options: Any) -> Tensor:
    floats_only(x)
    if rank == 3 and len(size) == 3:
        fits = all(n >= k for n, k in zip(x.shape[-3:], size, strict=False))
        require(fits, f"the input {x.meta} is smaller than the kernel {size}")
    if rank == 2:
        return ops.avg_pool2d(x, size, *options)
    return ops.avg_pool3d(x, size, *options).contiguous()


@lowers("max_pool1d")
def max_pool1d(
    x: Tensor,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Tensor:
    floats_only(x)
    sides = size, stride or size, padding, dilation
    decline_unless(x.ndim in (2, 3) and x.numel, "the input is empty or malformed")
    window = [(unit, *side) for unit, side in zip((1, 1, 0, 1), sides, strict=True)]
    return ops.max_pool2d(x.unsqueeze(-2), *window, ceil_mode).squeeze(-2).contiguous()


lowers("_adaptive_avg_pool2d")(ops.adaptive_avg_pool2d)
lowers("_adaptive_avg_pool3d")(lambda x, size: ops.adaptive_avg_pool3d(x, size).contiguous())


def _average_backward(rank: int, grad: Tensor, x: Tensor, size: Sizes, *options: Any) -> Tensor:
    stride, padding, ceil_mode, with_padding, divisor = options
    attrs = {"stride": tuple(stride), "padding": tuple(padding), "ceil_mode": ceil_mode}
    window = Window.of(rank, tuple(size), attrs)
    shares = widened(grad)[..., *[None] * rank] / (divisor or window.areas(x, with_padding))
    folded = window.fold(shares.expand(*grad.shape, *window.size), x.shape[-rank:])
    return _like_input(folded, x, rank)


def _peaks_backward(rank: int, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    floats_only(x)
    positions = options[-1].flatten(-rank)
    out = ops.zeros((*x.shape[:-rank], math.prod(x.shape[-rank:])), x.dtype.compute, x.place)
    ops.scatter_(out, -1, positions, widened(grad).flatten(-rank), True)
    return _like_input(out.view(x.shape), x, rank)


def _adaptive_average_backward(rank: int, grad: Tensor, x: Tensor) -> Tensor:
    if not grad.numel:
        return ops.zeros_like(x)
    for dim in range(x.ndim - rank, x.ndim):
        length = x.shape[dim]
        grad = adaptive_taps(dim, length, grad.shape[dim], x.dtype, x.place).adjoint(grad, length)
    return _like_input(grad, x, rank)


def _adaptive_peaks(rank: int, x: Tensor, size: Sizes) -> tuple[Tensor, ...]:
    floats_only(x)
    regular = x.ndim in (rank + 1, rank + 2) and len(size) == rank and min(size) > 0
    decline_unless(regular and x.numel, "the input or the result is empty or malformed")
    area = math.prod(x.shape[-rank:])
    values, positions = x, ops.iota(area, x.place).view(x.shape[-rank:])
    for dim in reversed(range(rank)):
        lead = x.ndim - rank
        taps = adaptive_taps(dim, x.shape[lead + dim], size[dim], x.dtype, x.place)
        values, positions = taps._replace(dim=lead + dim).gathered(values), taps.gathered(positions)
    axes = tuple(range(-1, -2 * rank, -2))
    peaks, found = ops.fused(peak_and_position, values, positions, area, axes=axes, outputs=2)
    layout = suggested_layout(x) if rank == 2 else DataLayout.NCHW
    return tuple(finished(t.squeeze(axes), t.dtype, layout) for t in (peaks, found))


def _unpool(rank: int, x: Tensor, positions: Tensor, size: Sizes, *window: Sizes) -> Tensor:
    floats_only(x)
    fits = x.ndim in (rank + 1, rank + 2) and x.shape == positions.shape and len(size) == rank
    steps_forward = all(len(sizes) == rank for sizes in window) and min((window or [[1]])[0]) > 0
    regular = fits and steps_forward and x.numel and min(size) > 0
    decline_unless(regular and positions.dtype is DataType.int64, "an argument is malformed")
    out = ops.zeros((*x.shape[:-rank], math.prod(size)), x.dtype, x.place)
    ops.scatter_(out, -1, positions.flatten(-rank), x.flatten(-rank))
    out = out.view(*x.shape[:-rank], *size)
    return _like_input(out, x, rank) if rank == 2 else out


for _rank in (2, 3):
    lowers(f"max_unpool{_rank}d")(partial(_unpool, _rank))
    for _name in (f"max_pool{_rank}d", f"max_pool{_rank}d_with_indices"):
        lowers(_name)(getattr(ops, _name))
    lowers(f"avg_pool{_rank}d")(partial(_average, _rank))
    lowers(f"avg_pool{_rank}d_backward")(partial(_average_backward, _rank))
    lowers(f"_adaptive_avg_pool{_rank}d_backward")(partial(_adaptive_average_backward, _rank))
    lowers(f"adaptive_max_pool{_rank}d")(partial(_adaptive_peaks, _rank))
    _backward = f"max_pool{_rank}d_with_indices_backward adaptive_max_pool{_rank}d_backward"
    lowers(_backward)(partial(_peaks_backward, _rank))
