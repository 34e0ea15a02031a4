"""Pooling over an image's last two or three dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from phisdk.core.dtype import DataType
from phisdk.core.shapes import Shape
from phisdk.core.tensor import Tensor
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.entry import OpFunction, op
from phisdk.dispatch.op import Result
from phisdk.dispatch.params import Input, Ints
from phisdk.dispatch.samples import Sample
from phisdk.ops import reductions
from phisdk.ops import scalar as s
from phisdk.ops._declare import FLOAT, REAL_NUMERIC, per_dim, refuse_float8, require, require_kind
from phisdk.ops._taps import adaptive_taps
from phisdk.ops._windows import Window, image_strides, peak_and_position
from phisdk.ops.creation import iota
from phisdk.ops.fusion import fused
from phisdk.ops.scalar import Expr


def _check_image(x: Input, rank: int) -> None:
    fits = x.ndim in (rank + 1, rank + 2) and all(x.shape[-rank:])
    require(fits, f"expected a {rank + 1}-D or {rank + 2}-D image that is not empty, not {x}")


def _resized(x: Input, size: Shape) -> Result:
    shape = (*x.shape[: -len(size)], *size)
    return Result(shape, x.dtype, image_strides(shape, len(size), x))


def _pooled(x: Input, rank: int, size: Shape, **attrs: Any) -> Result:
    _check_image(x, rank)
    require(x.shape[-rank - 1], f"expected at least one channel, not {x}")
    window = Window.of(rank, size, attrs)
    fits = all(2 * border <= n for border, n in zip(window.padding, window.size, strict=True))
    require(fits, f"padding {window.padding} is more than half of the kernel {window.size}")
    return _resized(x, window.counts(x.shape[-rank:]))


def _window(ctx: KernelContext, rank: int) -> Window:
    return Window.of(rank, ctx.attrs["kernel_size"], ctx.attrs)


def _max_pools(rank: int, samples: Sequence[Sample]) -> tuple[OpFunction, OpFunction]:
    def declaration(
        x: Input,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = (0,) * rank,
        dilation: Ints = (1,) * rank,
        ceil_mode: bool = False,
    ) -> Result:
        """The largest value in each window."""
        refuse_float8(require_kind(x.dtype, REAL_NUMERIC))
        attrs = {"stride": stride, "padding": padding, "dilation": dilation, "ceil_mode": ceil_mode}
        return _pooled(x, rank, kernel_size, **attrs)

    def with_indices(
        x: Input,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = (0,) * rank,
        dilation: Ints = (1,) * rank,
        ceil_mode: bool = False,
    ) -> list[Result]:
        """The largest value in each window, and where in its image it lies."""
        out = declaration(x, kernel_size, stride, padding, dilation, ceil_mode)
        return [out, out._replace(dtype=DataType.int64)]

    def peaks(ctx: KernelContext, x: Tensor) -> Tensor:
        window = _window(ctx, rank)
        return reductions.amax(window.over(x, x.dtype.limits[0]), window.axes)

    def peaks_and_positions(ctx: KernelContext, x: Tensor) -> tuple[Tensor, ...]:
        window, area = _window(ctx, rank), math.prod(x.shape[-rank:])
        positions = window.over(iota(area, x.place).view(x.shape[-rank:]), area)
        values = window.over(x, x.dtype.limits[0])
        found = fused(peak_and_position, values, positions, area, axes=window.axes, outputs=2)
        return tuple(t.squeeze(window.axes) for t in found)

    declare, name = partial(op, samples=samples), f"max_pool{rank}d"
    both = declare(f"{name}_with_indices", decomposition=peaks_and_positions, output_count=2)
    return declare(name, decomposition=peaks)(declaration), both(with_indices)


def _sum_over(x: Expr, divisor: Expr) -> Expr:
    return (s.sum(x) / divisor).to(x.dtype)


def _average_pool(rank: int, samples: Sequence[Sample]) -> OpFunction:
    def means(ctx: KernelContext, x: Tensor) -> Tensor:
        window = _window(ctx, rank)
        divisor = ctx.attrs["divisor_override"] or window.areas(x, ctx.attrs["count_include_pad"])
        return fused(_sum_over, window.over(x), divisor, axes=window.axes).squeeze(window.axes)

    @op(f"avg_pool{rank}d", decomposition=means, samples=samples)
    def declaration(
        x: Input,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = (0,) * rank,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Result:
        """The mean of each window."""
        require_kind(x.dtype, FLOAT)
        require(divisor_override != 0, "the divisor must not be zero")
        return _pooled(x, rank, kernel_size, stride=stride, padding=padding, ceil_mode=ceil_mode)

    return declaration


def _adaptive_means(ctx: KernelContext, x: Tensor) -> Tensor:
    x = x.astype(x.dtype.compute)
    for dim, count in reversed(list(enumerate(ctx.outputs[0].shape))):
        length = x.shape[dim]
        if length % count:
            x = adaptive_taps(dim, length, count, x.dtype, x.place).apply(x)
        elif length != count:
            x = reductions.mean(x.unfold(dim, length // count, length // count), -1)
    return x


def _adaptive_pool(rank: int, samples: Sequence[Sample]) -> OpFunction:
    @op(f"adaptive_avg_pool{rank}d", decomposition=_adaptive_means, samples=samples)
    def declaration(x: Input, output_size: Ints) -> Result:
        """Means over the windows that give an image of `output_size`."""
        _check_image(x, rank)
        require_kind(x.dtype, FLOAT)
        return _resized(x, per_dim(output_size, rank, "output_size", 0))

    return declaration


_IMAGES = [
    Sample((2, 3, 8, 9), 2),
    Sample((3, 9, 8), 3, 2, 1),
    Sample((1, 2, 7, 8), (3, 2), 2, (1, 0), ceil_mode=True),
]
_VOLUMES = [Sample((2, 2, 4, 5, 6), (2, 3, 2), 2, (0, 1, 1), ceil_mode=True)]

max_pool2d, max_pool2d_with_indices = _max_pools(2, [*_IMAGES, Sample((1, 2, 9, 9), 2, 1, 0, 2)])
max_pool3d, max_pool3d_with_indices = _max_pools(3, _VOLUMES)
avg_pool2d = _average_pool(
    2, [*_IMAGES, Sample((2, 7, 8), 3, 2, 1, True, False), Sample((2, 4, 4), 2, divisor_override=3)]
)
avg_pool3d = _average_pool(3, _VOLUMES)
adaptive_avg_pool2d = _adaptive_pool(
    2, [Sample((2, 3, 6, 8), 1), Sample((2, 5, 7), 3), Sample((1, 2, 6, 4), (3, 2))]
)
adaptive_avg_pool3d = _adaptive_pool(3, [Sample((2, 2, 4, 5, 3), (2, 3, 4))])
