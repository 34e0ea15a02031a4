"""Reading and writing at positions that tensors give."""

from __future__ import annotations

import numpy as np

from phisdk.plugin import KernelContext, Launch, TensorMeta, errors
from phisdk_cpu.arrays import FEW, Array, quietly

_LONG_SLICE = 256
"""From this many elements on, adding slices in a Python loop beats `np.add.at`."""


def _check(index: Array, dim: int, size: int) -> None:
    # Seen as unsigned, a negative index is too large.
    if np.maximum.reduce(index.view(np.uint64), None) >= size:
        low = index.min()
        raise errors.OutOfRangeError(
            f"index {low if low < 0 else index.max()} is out of bounds for dimension {dim} "
            f"with size {size}"
        )


def _take(out: Array, x: Array, dim: int, index: Array) -> None:
    _check(index, dim, x.shape[dim])
    if x.flags.c_contiguous:
        x.take(index, dim, out, "clip")  # The default mode would copy `out`.
    else:
        out[...] = x[(slice(None),) * dim + (index,)]  # `take` would copy all of `x`.


def index_select(ctx: KernelContext) -> Launch:
    dim = ctx.attrs["dim"]
    if not ctx.inputs[0].ndim:
        return lambda out, x, index: _take(out[None], x[None], 0, index.reshape(1))
    return lambda out, x, index: _take(out, x, dim, index.reshape(-1))


def embedding(ctx: KernelContext) -> Launch:
    return lambda out, index, weight: _take(out, weight, 0, index)


def _line(index: TensorMeta, dim: int) -> tuple[int | slice, ...] | None:
    """The subscript of the one line of `index` that every other repeats, if there is one."""
    others = (d for d in range(index.ndim) if d != dim and index.shape[d] > 1)
    if any(index.strides[d] for d in others):
        return None
    return tuple(slice(None) if d == dim else 0 for d in range(index.ndim))


def _elements(x: Array, dim: int, index: Array) -> tuple[Array, Array]:
    """A view of `x`, and the subscript of it that `index` means. Flat ones are much faster."""
    grid = np.indices(index.shape, sparse=True)
    if not x.flags.forc or index.size <= FEW // 8:
        return x, (*grid[:dim], index, *grid[dim + 1 :])
    strides = [stride // x.itemsize for stride in x.strides]
    first = sum(grid[d] * stride for d, stride in enumerate(strides) if d != dim)
    return x.ravel("K"), (index if strides[dim] == 1 else index * strides[dim]) + first


def gather(ctx: KernelContext) -> Launch:
    dim = ctx.attrs["dim"]
    if line := _line(ctx.inputs[1], dim):
        return lambda out, x, index: _take(out, x, dim, index[line])

    def run(out: Array, x: Array, index: Array) -> None:
        _check(index, dim, x.shape[dim])
        view, at = _elements(x, dim, index)
        if isinstance(at, tuple):
            out[...] = view[at]
        else:
            view.take(at, 0, out, "clip")

    return run


def scatter_(ctx: KernelContext) -> Launch:
    dim, accumulate, positions = ctx.attrs["dim"], ctx.attrs["accumulate"], ctx.inputs[1]
    line, before, wide = _line(positions, dim), (slice(None),) * dim, ctx.dtype.compute.numpy
    long = positions.numel >= _LONG_SLICE * positions.shape[dim]
    column = (-1, *(1,) * (positions.ndim - 1 - dim))

    def scatter(x: Array, index: Array, source: Array) -> None:
        if line and not accumulate:
            x[(*before, index)] = source
        elif line and long:
            x, source = x.swapaxes(0, dim), source.swapaxes(0, dim)
            for position, part in zip(index.tolist(), source, strict=True):
                total = x[position]
                np.add(total, part, total)
        else:
            index = np.broadcast_to(index.reshape(column), source.shape) if line else index
            view, at = _elements(x, dim, index)
            if not isinstance(at, tuple):
                at, source = at.ravel(), source.ravel()
            if accumulate:
                np.add.at(view, at, source)
            else:
                view[at] = source

    def run(x: Array, index: Array, source: Array) -> None:
        index = index[line] if line else index
        _check(index, dim, x.shape[dim])
        if not accumulate or x.dtype == wide:
            return scatter(x, index, source)
        touched, slots = np.unique(index, return_inverse=True)
        totals = x[(*before, touched)].astype(wide)
        scatter(totals, slots.reshape(index.shape), source.astype(wide))
        x[(*before, touched)] = totals

    return quietly(run)
