"""The ops that are not formulas."""

from __future__ import annotations

from typing import Any

import numpy as np

from phisdk.plugin import Backend, DataLayout, KernelContext, errors, ops
from phisdk_cpu.convolution import conv2d
from phisdk_cpu.products import matmul


@np.errstate(all="ignore")
def cumsum(ctx: KernelContext, out: Any, x: Any) -> None:
    wide = np.float64 if ctx.dtype.is_float else ctx.dtype.numpy
    out[...] = np.cumsum(x.astype(wide, copy=False), axis=1)


def argsort(ctx: KernelContext, out: Any, x: Any, *, descending: bool) -> None:
    x = x.astype(ctx.dtype.compute.numpy, copy=False)
    if descending:
        out[...] = x.shape[1] - 1 - np.argsort(x[:, ::-1], kind="stable")[:, ::-1]
    else:
        out[...] = np.argsort(x, kind="stable")


def _positions(x: Any, dim: int, index: Any) -> tuple[Any, ...]:
    low, high = index.min(), index.max()
    if low < 0 or high >= x.shape[dim]:
        raise errors.OutOfRangeError(
            f"index {low if low < 0 else high} is out of bounds for dimension {dim} "
            f"with size {x.shape[dim]}"
        )
    grid = np.indices(index.shape, sparse=True)
    return (*grid[:dim], index, *grid[dim + 1 :])


def gather(ctx: KernelContext, out: Any, x: Any, index: Any, *, dim: int) -> None:
    out[...] = x[_positions(x, dim, index)]


@np.errstate(all="ignore")
def scatter_(
    ctx: KernelContext, x: Any, index: Any, source: Any, *, dim: int, accumulate: bool
) -> None:
    if accumulate:
        np.add.at(x, _positions(x, dim, index), source)
    else:
        x[_positions(x, dim, index)] = source


def register(backend: Backend) -> None:
    for strided in (gather, scatter_):
        backend.kernel(getattr(ops, strided.__name__), layout=DataLayout.ANY)(strided)
    backend.kernel(ops.cumsum)(cumsum)
    backend.kernel(ops.argsort)(argsort)
    backend.kernel(ops.conv2d, layout=DataLayout.ANY, builds=True)(conv2d)
    backend.kernel(ops.matmul, layout=DataLayout.ANY, builds=True)(matmul)
