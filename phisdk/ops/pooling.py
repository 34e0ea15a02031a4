"""Pooling over an image's last two dimensions."""

from __future__ import annotations

from typing import Any

from phisdk.core.dtype import DataType
from phisdk.core.shapes import Shape
from phisdk.core.tensor import Tensor
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.entry import op
from phisdk.dispatch.op import Result
from phisdk.dispatch.params import Input, Ints
from phisdk.dispatch.samples import Sample
from phisdk.ops import reductions
from phisdk.ops import scalar as s
from phisdk.ops._declare import FLOAT, REAL_NUMERIC, pair, require, require_kind
from phisdk.ops._windows import Window, image_strides
from phisdk.ops.arrangement import pad, stack
from phisdk.ops.creation import iota, ones
from phisdk.ops.fusion import fused
from phisdk.ops.scalar import Expr

_WINDOW_AXES = (-2, -1)
_POOLS = [
    Sample((2, 3, 8, 9), 2),
    Sample((3, 9, 8), 3, 2, 1),
    Sample((1, 2, 7, 8), (3, 2), 2, (1, 0), ceil_mode=True),
]
_MAX_POOLS = [*_POOLS, Sample((1, 2, 9, 9), 2, 1, 0, 2)]


def _resized(x: Input, size: Shape) -> Result:
    shape = (*x.shape[:-2], *size)
    return Result(shape, x.dtype, image_strides(shape, x))


def _check_image(x: Input) -> None:
    require(x.ndim in (3, 4) and all(x.shape[-2:]), f"expected a 3-D or 4-D image, not {x}")


def _pooled(x: Input, size: Shape, **attrs: Any) -> Result:
    _check_image(x)
    window = Window.of(size, attrs)
    fits = all(2 * border <= n for border, n in zip(window.padding, window.size, strict=True))
    require(fits, f"padding {window.padding} is more than half of the kernel {window.size}")
    return _resized(x, window.counts(x.shape[-2:]))


def _window(ctx: KernelContext) -> Window:
    return Window.of(ctx.attrs["kernel_size"], ctx.attrs)


@op(samples=_MAX_POOLS)
def max_pool2d(
    x: Input,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = (0, 0),
    dilation: Ints = (1, 1),
    ceil_mode: bool = False,
) -> Result:
    """The largest value in each window."""
    require_kind(x.dtype, REAL_NUMERIC)
    return _pooled(
        x, kernel_size, stride=stride, padding=padding, dilation=dilation, ceil_mode=ceil_mode
    )


@max_pool2d.op.decomposed
def _max_pool2d(ctx: KernelContext, x: Tensor) -> Tensor:
    return reductions.amax(_window(ctx).over(x, x.dtype.limits[0]), _WINDOW_AXES)


@op(output_count=2, samples=_MAX_POOLS)
def max_pool2d_with_indices(
    x: Input,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = (0, 0),
    dilation: Ints = (1, 1),
    ceil_mode: bool = False,
) -> list[Result]:
    """`max_pool2d`, and where in its image each value lies."""
    out = max_pool2d.op.declaration(x, kernel_size, stride, padding, dilation, ceil_mode)
    return [out, out._replace(dtype=DataType.int64)]


def _peak_and_position(x: Expr, position: Expr, outside: Expr) -> tuple[Expr, Expr]:
    peak = s.amax(x)
    return peak.to(x.dtype), s.amin(s.where(x.eq(peak) | s.isnan(x), position, outside))


@max_pool2d_with_indices.op.decomposed
def _max_pool2d_with_indices(ctx: KernelContext, x: Tensor) -> tuple[Tensor, ...]:
    window, area = _window(ctx), x.shape[-2] * x.shape[-1]
    positions = window.over(iota(area, x.place).view(x.shape[-2:]), area)
    values = window.over(x, x.dtype.limits[0])
    found = fused(_peak_and_position, values, positions, area, axes=_WINDOW_AXES, outputs=2)
    return tuple(t[..., 0, 0] for t in found)


@op(
    samples=[
        *_POOLS,
        Sample((2, 7, 8), 3, 2, 1, True, False),
        Sample((2, 4, 4), 2, divisor_override=3),
    ]
)
def avg_pool2d(
    x: Input,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = (0, 0),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Result:
    """The mean of each window."""
    require_kind(x.dtype, FLOAT)
    require(divisor_override != 0, "the divisor must not be zero")
    return _pooled(x, kernel_size, stride=stride, padding=padding, ceil_mode=ceil_mode)


def _sum_over(x: Expr, divisor: Expr) -> Expr:
    return (s.sum(x) / divisor).to(x.dtype)


@avg_pool2d.op.decomposed
def _avg_pool2d(ctx: KernelContext, x: Tensor) -> Tensor:
    window, divisor = _window(ctx), ctx.attrs["divisor_override"]
    if divisor is None:
        counted, counter = ones(x.shape[-2:], x.dtype.compute, x.place), window
        if ctx.attrs["count_include_pad"]:
            down, across = window.padding
            counted = pad(counted, (across, across, down, down), 1)
            counter = window._replace(padding=(0, 0))
        rows, columns = ctx.outputs[0].shape[-2:]
        divisor = reductions.sum(counter.over(counted)[:rows, :columns], _WINDOW_AXES, True)
    return fused(_sum_over, window.over(x), divisor, axes=_WINDOW_AXES)[..., 0, 0]


@op(samples=[Sample((2, 3, 6, 8), 1), Sample((2, 5, 7), 3), Sample((1, 2, 6, 4), (3, 2))])
def adaptive_avg_pool2d(x: Input, output_size: Ints) -> Result:
    """Means over the windows that give an image of `output_size`."""
    _check_image(x)
    require_kind(x.dtype, FLOAT)
    return _resized(x, pair(output_size, "output_size", 0))


@adaptive_avg_pool2d.op.decomposed
def _adaptive_avg_pool2d(ctx: KernelContext, x: Tensor) -> Tensor:
    x = x.astype(x.dtype.compute)
    for dim in (x.ndim - 1, x.ndim - 2):
        length, count = x.shape[dim], ctx.outputs[0].shape[dim]
        if length % count == 0:
            x = reductions.mean(x.unfold(dim, length // count, length // count), -1)
        else:
            spans = [(i * length // count, -(-(i + 1) * length // count)) for i in range(count)]
            x = stack([reductions.mean(x.slice(dim, *span), dim) for span in spans], dim)
    return x
