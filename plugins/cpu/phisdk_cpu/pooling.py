"""Pooling, one dimension of the image after another and with no padded copy."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from phisdk.plugin import KernelContext, Launch
from phisdk_cpu.arrays import BLOCK, Array, block_shape, cuts, quietly


class _Side(NamedTuple):
    """The windows along one dimension, which `axis` counts from the end."""

    axis: int
    length: int
    windows: int
    size: int
    stride: int
    padding: int
    dilation: int

    def taps(self) -> list[tuple[Array, Array]]:
        """For each tap: the windows in which it lies inside the image, and where it lies."""
        taps, after = [], (slice(None),) * (-self.axis - 1)
        for offset in range(-self.padding, self.size * self.dilation - self.padding, self.dilation):
            first = max(-(offset // self.stride), 0)
            end = min((self.length - 1 - offset) // self.stride + 1, self.windows)
            if first < end:
                inside = slice(
                    first * self.stride + offset, (end - 1) * self.stride + offset + 1, self.stride
                )
                taps.append(((..., slice(first, end), *after), (..., inside, *after)))
        return taps

    def areas(self, with_padding: bool) -> Array:
        starts, border = (
            np.arange(self.windows) * self.stride - self.padding,
            self.padding * with_padding,
        )
        return np.minimum(starts + self.size, self.length + border) - np.maximum(starts, -border)


def _sides(ctx: KernelContext) -> list[_Side]:
    rank, attrs = 3 if "3d" in ctx.op.name else 2, ctx.attrs
    size = attrs["kernel_size"]
    given = (size, attrs["stride"] or size, attrs["padding"], attrs.get("dilation", (1,)))
    shapes = (ctx.inputs[0].shape, ctx.outputs[0].shape)
    return [
        _Side(axis, *(values[axis if len(values) > 1 else 0] for values in (*shapes, *given)))
        for axis in range(-rank, 0)
    ]


def _pool(ctx: KernelContext, ufunc: np.ufunc, identity: float, divisor: Array = None) -> Launch:
    sides, images, wide = _sides(ctx), ctx.inputs[0], ctx.dtype.compute.numpy
    passes = [(side.axis, side.windows, side.taps()) for side in sides]
    lead = images.shape[: -len(sides)]
    whole = [size if stride == 1 else 1 for size, stride in zip(lead, images.strides, strict=False)]
    block = block_shape(lead, 2 * BLOCK * math.prod(lead) // images.numel, whole)

    def run(out: Array, x: Array) -> None:
        for cut in cuts(lead, block):
            part = x[cut].astype(wide, copy=False)
            for axis, count, taps in passes:
                shape = list(part.shape)
                shape[axis] = count
                pooled = np.empty_like(part, shape=shape)
                pooled.fill(identity)
                for windows, inside in taps:
                    ufunc(target := pooled[windows], part[inside], out=target)
                part = pooled
            out[cut] = part if divisor is None else np.divide(part, divisor, part)

    return quietly(run)


def max_pool(ctx: KernelContext) -> Launch:
    return _pool(ctx, np.maximum, ctx.dtype.limits[0])


def avg_pool(ctx: KernelContext) -> Launch:
    areas = math.prod(np.ix_(*(s.areas(ctx.attrs["count_include_pad"]) for s in _sides(ctx))))
    divisor = np.array(ctx.attrs["divisor_override"] or areas, ctx.dtype.compute.numpy)
    return _pool(ctx, np.add, 0, divisor if np.ptp(divisor) else divisor.max())
