"""Joining, padding and reversing."""

from __future__ import annotations

import numpy as np

from phisdk.plugin import KernelContext, Launch, host_number
from phisdk_cpu.arrays import Array


def cat(ctx: KernelContext) -> Launch:
    dim = ctx.attrs["dim"]
    return lambda out, *parts: np.concatenate(parts, dim, out)


def pad(ctx: KernelContext) -> Launch:
    widths, shape = ctx.attrs["widths"], ctx.inputs[0].shape
    kept, inside = list[slice](), list[slice]()
    for size, before, after in zip(reversed(shape), widths[::2], widths[1::2], strict=False):
        length = size + min(before, 0) + min(after, 0)
        kept.insert(0, slice(max(-before, 0), max(-before, 0) + length))
        inside.insert(0, slice(max(before, 0), max(before, 0) + length))

    def run(out: Array, x: Array, value: complex) -> None:
        out[...] = host_number(value, ctx.dtype)
        out[..., *inside] = x[..., *kept]

    return run


def flip(ctx: KernelContext) -> Launch:
    dims, rank = ctx.attrs["dims"], ctx.inputs[0].ndim
    backwards = [slice(None, None, -1 if dim in dims else 1) for dim in range(rank)]
    return lambda out, x: np.copyto(out, x[..., *backwards])
