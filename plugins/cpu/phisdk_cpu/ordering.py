"""Scans, sorts and searches along one dimension."""

from __future__ import annotations

import numpy as np

from phisdk.plugin import KernelContext, Kind, Launch
from phisdk_cpu.arrays import BLOCK, FEW, Array, block_shape, cuts, quietly

_WIDEST = {Kind.FLOAT: np.float64, Kind.COMPLEX: np.complex128}
_SIDE_BY_SIDE = 256


def _by_rows(ctx: KernelContext, run: Launch) -> Launch:
    """`run(*outputs, x)` on blocks of rows, with the working dimension last and `x` widened."""
    dim, wide = ctx.attrs["dim"], ctx.dtype.compute.numpy
    shape = list(ctx.inputs[0].shape or [1])
    shape[dim], shape[-1] = shape[-1], shape[dim]
    lead = tuple(shape[:-1])
    block = block_shape(lead, BLOCK // shape[-1])

    def launch(*data: Array) -> None:
        *outputs, x = (t.swapaxes(dim, -1) if t.ndim else t[None] for t in data)
        for cut in cuts(lead, block):
            run(*[out[cut] for out in outputs], x[cut].astype(wide, copy=False))

    return quietly(launch)


def scan(ctx: KernelContext) -> Launch:
    ufunc = {"cumsum": np.add, "cumprod": np.multiply}[ctx.op.name]
    total = _WIDEST.get(ctx.dtype.kind, ctx.dtype.numpy)

    def run(out: Array, x: Array) -> None:
        out[...] = ufunc.accumulate(x, -1, total)

    def by_slices(out: Array, x: Array) -> None:
        out, x = out.swapaxes(0, dim), x.swapaxes(0, dim)
        running = np.full_like(x[0], ufunc.identity, total)
        for target, part in zip(out, x, strict=True):
            target[...] = ufunc(running, part, running)

    # NumPy has no vector code for a scan, but it has for each step of many that lie side by side.
    dim, (meta,) = ctx.attrs["dim"], ctx.inputs
    beside = (
        meta.ndim > 1 and min(meta.strides[dim], meta.numel // meta.shape[dim]) >= _SIDE_BY_SIDE
    )
    return quietly(by_slices) if beside else _by_rows(ctx, run)


def _order(x: Array, descending: bool) -> Array:
    if descending:
        return x.shape[-1] - 1 - x[..., ::-1].argsort(kind="stable")[..., ::-1]
    return x.argsort(kind="stable")


def argsort(ctx: KernelContext) -> Launch:
    return _by_rows(ctx, lambda out, x: np.copyto(out, _order(x, ctx.attrs["descending"])))


def _best(x: Array, k: int, largest: bool) -> Array:
    """The first `k` of `_order`. Only they are sorted, unless the last of them has a tie."""
    length = x.shape[-1]
    if x.size > FEW // 8 and 2 * k < length:
        at = length - k if largest else k - 1
        last = np.partition(x, at)[..., at, None]
        chosen = np.flatnonzero(~(x < last) if largest else (x <= last) | (last != last))
        if chosen.size == last.size * k:
            chosen = chosen.reshape(*x.shape[:-1], k) % length
            return np.take_along_axis(
                chosen, _order(np.take_along_axis(x, chosen, -1), largest), -1
            )
    return _order(x, largest)[..., :k]


def topk(ctx: KernelContext) -> Launch:
    def run(values: Array, positions: Array, x: Array) -> None:
        positions[...] = _best(x, values.shape[-1], ctx.attrs["largest"])
        values[...] = np.take_along_axis(x, positions, -1)

    return _by_rows(ctx, run)


def searches_one_or_all(ctx: KernelContext) -> bool:
    return len(ctx.attrs["dim"]) in (1, ctx.inputs[0].ndim) and ctx.inputs[0].ndim > 0


def search(ctx: KernelContext) -> Launch:
    find, dims, wide = getattr(np.ndarray, ctx.op.name), ctx.attrs["dim"], ctx.dtype.compute.numpy
    axis, keepdim = dims[0] if len(dims) == 1 else None, ctx.attrs["keepdim"]
    return lambda out, x: find(x.astype(wide, copy=False), axis, out, keepdims=keepdim)
