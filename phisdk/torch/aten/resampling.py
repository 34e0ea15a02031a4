"""Interpolation and edge padding, one dimension at a time, with their backward passes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from phisdk import ops
from phisdk.core.dtype import DataType
from phisdk.core.layout import DataLayout
from phisdk.core.tensor import Tensor
from phisdk.ops import scalar as s
from phisdk.ops._declare import require
from phisdk.ops._taps import Taps, grid
from phisdk.ops.scalar import Expr
from phisdk.torch.aten._arguments import Sizes, finished, floats_only, suggested_layout
from phisdk.torch.aten._table import decline_unless, lowers

Sampler = Callable[..., tuple[Tensor, ...]]
"""From a tensor that lends its dtype and place, two lengths and options, to `Taps` fields."""


def clamped(position: Expr, length: Expr) -> Expr:
    return s.minimum(s.maximum(position.to(DataType.int64), 0), length - 1)


def _nearest_source(result: Expr, step: Expr, shift: Expr, length: Expr) -> Expr:
    return clamped(s.floor((result.to(DataType.float32) + shift) * step), length)


def _nearest(shift: float, x: Tensor, length: int, count: int, scale: Any) -> tuple[Tensor]:
    step = 1 / scale if scale else length / count
    return (ops.fused(_nearest_source, ops.iota(count, x.place), step, shift, length),)


def _linear_taps(result: Expr, tap: Expr, step: Expr, shift: Expr, length: Expr) -> Any:
    source = s.maximum((result + shift) * step - shift, 0)
    low = s.minimum(s.floor(source), length - 1)
    ahead = s.minimum(source - low, 1)
    return clamped(low + tap, length), s.where(tap.eq(0), 1 - ahead, ahead)


def cubic(distance: Expr, a: float) -> Expr:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return s.where(distance < 1, near, s.where(distance < 2, far, 0))


def _cubic_taps(result: Expr, tap: Expr, step: Expr, shift: Expr, length: Expr) -> Any:
    source = (result + shift) * step - shift
    low = s.minimum(s.floor(source), length - 1)
    ahead = s.minimum(source - low, 1)
    return clamped(low - 1 + tap, length), cubic(abs(ahead + 1 - tap), -0.75)


def _step(length: int, count: int, scale: Any, align_corners: bool) -> float:
    if align_corners:
        return (length - 1) / (count - 1) if count > 1 else 0.0
    return 1 / scale if scale else length / count


def _interpolating(body: Any, taps: int, x: Tensor, length: int, count: int, *options: Any) -> Any:
    floats_only(x)
    results, counter = grid(count, taps, x.place)
    step, shift = _step(length, count, *options), 0.0 if options[1] else 0.5
    if taps == 2 and length == count:
        step = 1.0
    return ops.fused(body, results.astype(x.dtype.compute), counter, step, shift, length, outputs=2)


def _filtered(weigh: Any, result: Expr, tap: Expr, step: Expr, reach: Expr, length: Expr) -> Any:
    centre = (result + 0.5) * step
    position = s.maximum(s.trunc(centre - reach + 0.5), 0) + tap
    inside = position < s.minimum(s.trunc(centre + reach + 0.5), length)
    stretch = s.maximum(step.to(result.dtype), 1)
    weight = s.where(inside, weigh(abs(position - centre + 0.5) / stretch), 0)
    return clamped(position, length), s.where(s.sum(weight).eq(0), 0, weight / s.sum(weight))


def _antialiased(body: Any, radius: int, x: Tensor, length: int, count: int, *options: Any) -> Any:
    floats_only(x)
    step = _step(length, count, *options)
    reach = radius * max(step, 1.0)
    results, counter = grid(count, 2 * math.ceil(reach) + 1, x.place)
    results = results.astype(x.dtype.compute)
    return ops.fused(body, results, counter, step, reach, length, axes=(1,), outputs=2)


def _resizing(
    sampler: Sampler, aligns: bool, x: Tensor, source: Sizes, target: Sizes, options: Sizes
) -> Iterator[Taps]:
    corners, scales = options[:aligns], [*options[aligns:], None, None, None]
    for dim, (length, count) in enumerate(zip(source[2:], target, strict=True)):
        yield Taps(2 + dim, *sampler(x, length, count, scales[dim], *corners))


def _declare_resize(name: str, rank: int, sampler: Sampler, aligns: bool) -> None:
    @lowers(name)
    def forward(x: Tensor, size: Sizes, *options: Any) -> Tensor:
        fits = x.ndim == len(size) + 2 == rank + 2 and min(*x.shape[1:], *size) > 0
        require(fits, f"{x.meta} cannot be resized to {size}")
        decline_unless(x.dtype.is_float or x.dtype is DataType.uint8, f"the input is {x.dtype}")
        # Channels that are innermost stay there, so that each tap copies a whole row of them.
        layout = suggested_layout(x)
        moved = layout is DataLayout.NHWC
        out = x.movedim(1, -1) if moved else x
        for taps in reversed(list(_resizing(sampler, aligns, x, x.shape, size, options))):
            out = taps._replace(dim=taps.dim - moved).apply(out)
        return finished(out.movedim(-1, 1) if moved else out, x.dtype, layout)

    @lowers(f"{name}_backward")
    def backward(grad: Tensor, size: Sizes, shape: Sizes, *options: Any) -> Tensor:
        out = grad
        for taps in _resizing(sampler, aligns, grad, shape, size, options):
            out = taps.adjoint(out, shape[taps.dim])
        return finished(out, grad.dtype, suggested_layout(grad))


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _declare_resize(f"upsample_nearest{_rank}d", _rank, partial(_nearest, 0.0), False)
    _declare_resize(f"_upsample_nearest_exact{_rank}d", _rank, partial(_nearest, 0.5), False)
    _declare_resize(
        f"upsample_{_linear}{_rank}d", _rank, partial(_interpolating, _linear_taps, 2), True
    )
_declare_resize("upsample_bicubic2d", 2, partial(_interpolating, _cubic_taps, 4), True)
_TRIANGLE = partial(_filtered, lambda distance: s.maximum(1 - distance, 0))
_KEYS = partial(_filtered, partial(cubic, a=-0.5))
_declare_resize("_upsample_bilinear2d_aa", 2, partial(_antialiased, _TRIANGLE, 1), True)
_declare_resize("_upsample_bicubic2d_aa", 2, partial(_antialiased, _KEYS, 2), True)


def _reflected(result: Expr, before: Expr, length: Expr) -> Expr:
    return length - 1 - abs(length - 1 - abs(result - before))


def _replicated(result: Expr, before: Expr, length: Expr) -> Expr:
    return clamped(result - before, length)


def _padding(body: Any, rank: int, x: Tensor, widths: Sizes) -> Iterator[Taps]:
    fits = x.ndim in (rank + 1, rank + 2) and len(widths) == 2 * rank and all(x.shape[-rank - 1 :])
    require(fits, f"{widths} cannot pad {x.meta}")
    for i in range(1, rank + 1):
        length, (before, after) = x.shape[-i], widths[2 * i - 2 : 2 * i]
        decline_unless(length + before + after > 0, "nothing is left")
        reaches = body is _replicated or max(before, after) < length
        require(
            reaches, f"Padding size should be less than the input dimension: {widths} for {x.meta}"
        )
        results = ops.iota(length + before + after, x.place)
        yield Taps(x.ndim - i, ops.fused(body, results, before, length))


def _pad(body: Any, rank: int, x: Tensor, widths: Sizes) -> Tensor:
    decline_unless(x.dtype is not DataType.bool, "the input is bool")
    out = x
    for taps in _padding(body, rank, x, widths):
        out = taps.apply(out)
    return out.contiguous(suggested_layout(x))


def _pad_backward(body: Any, rank: int, grad: Tensor, x: Tensor, widths: Sizes) -> Tensor:
    for taps in _padding(body, rank, x, widths):
        grad = taps.adjoint(grad, x.shape[taps.dim])
    return finished(grad, x.dtype, suggested_layout(x))


for _name, _body in (("reflection", _reflected), ("replication", _replicated)):
    for _rank in (1, 2, 3):
        lowers(f"{_name}_pad{_rank}d")(partial(_pad, _body, _rank))
        lowers(f"{_name}_pad{_rank}d_backward")(partial(_pad_backward, _body, _rank))
