"""Convolution as matrix products."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from phisdk.plugin import KernelContext, Launch
from phisdk_cpu.arrays import quietly


def conv2d(ctx: KernelContext) -> Launch:
    wide, groups = ctx.dtype.compute.numpy, ctx.attrs["groups"]
    (sh, sw), (ph, pw), (dh, dw) = (ctx.attrs[n] for n in ("stride", "padding", "dilation"))

    def run(out: Any, x: Any, weight: Any, bias: Any) -> None:
        x = np.pad(x.astype(wide, copy=False), [(0, 0), (0, 0), (ph, ph), (pw, pw)])
        kh, kw = weight.shape[2:]
        reach = (dh * (kh - 1) + 1, dw * (kw - 1) + 1)
        windows = sliding_window_view(x, reach, (2, 3))[:, :, ::sh, ::sw, ::dh, ::dw]
        filters = weight.astype(wide, copy=False).reshape(
            groups, len(weight) // groups, weight[0].size
        )
        shape = (len(x), groups, filters.shape[2], out[0, 0].size)
        made = (filters @ windows.transpose(0, 1, 4, 5, 2, 3).reshape(shape)).reshape(out.shape)
        out[...] = made if bias is None else made + bias.astype(wide)[:, None, None]

    return quietly(run)
