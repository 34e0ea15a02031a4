"""Reductions that keep their dimensions. Float sums add short runs, and then the runs' totals."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from phisdk.plugin import DataType
from phisdk_cpu.arrays import FEW, Array, Shape

Reducer = Callable[..., Array]

UFUNCS = {"sum": np.add, "prod": np.multiply, "amax": np.maximum, "amin": np.minimum}
_RUN = 64
"""Terms added one after another. Rounding error grows with it."""
_DOT_RUN = 4096
"""On contiguous rows BLAS keeps 32 or more partial sums, so its runs can be longer."""
_ONES = {np.dtype(kind): np.ones(_DOT_RUN, kind) for kind in (np.float32, np.float64)}


def takes_factors(dtype: DataType, shape: Shape, axes: Shape) -> bool:
    """Whether the sum's reducer can take two arrays of `shape`, and multiply as it adds."""
    rows_first = axes == (-1,) or (-1 in axes and shape[-1] >= _RUN)
    return dtype.numpy in _ONES and rows_first and 0 not in shape


def identity(kind: str, dtype: DataType) -> float:
    low, high = dtype.limits
    return {"sum": 0, "prod": 1, "amax": low, "amin": high}[kind]


def reducer(kind: str, dtype: DataType, shape: Shape, axes: Shape) -> Reducer:
    """A function from an array of `shape` to a new one. `axes` count from the end."""
    ufunc, initial = UFUNCS[kind], identity(kind, dtype)

    def plain(axis: int | Shape) -> Reducer:
        # With `initial`, NumPy does not copy the first of every row apart.
        return lambda x: ufunc.reduce(x, axis, dtype.numpy, keepdims=True, initial=initial)

    dots = kind == "sum" and takes_factors(dtype, shape, axes)
    if not dots and math.prod(shape[axis] for axis in axes) <= _RUN and math.prod(shape) <= FEW:
        return plain(axes)
    if 0 in shape or not axes:
        return plain(axes)
    steps: list[Reducer] = []
    for axis in sorted(axes, key=lambda axis: (not (dots and axis == -1), axis)):
        if axis != -1:
            steps.append(partial(_outer, plain(axis), plain(axis - 1), ufunc, axis))
        elif dots:
            steps.append(row_sums)
        else:
            steps.append(partial(row_peaks, ufunc) if kind in ("amax", "amin") else plain(-1))
    return steps[0] if len(steps) == 1 else partial(_in_turn, steps)


def _in_turn(steps: list[Reducer], *factors: Array) -> Array:
    x = steps[0](*factors)
    for step in steps[1:]:
        x = step(x)
    return x


def _outer(whole: Reducer, runs: Reducer, ufunc: np.ufunc, axis: int, x: Array) -> Array:
    """Folding the axis also lengthens NumPy's inner loop where the rows are short."""
    count, left = divmod(x.shape[axis], _RUN)
    if count < 2:
        return whole(x)
    after = (slice(None),) * (-axis - 1)
    lead, trail = x.shape[:axis], x.shape[axis + 1 :]
    folded = runs(x[..., left:, *after].reshape(*lead, _RUN, count, *trail))
    total = _outer(whole, runs, ufunc, axis, folded.reshape(*lead, count, *trail))
    return ufunc(total, whole(x[..., :left, *after]), out=total) if left else total


def row_peaks(ufunc: np.ufunc, x: Array) -> Array:
    """`reduceat` pays less for each row than `reduce` does."""
    if x.size <= FEW or not x.flags.c_contiguous:
        return ufunc.reduce(x, -1, keepdims=True)
    starts = np.arange(0, x.size, x.shape[-1])
    return ufunc.reduceat(x.reshape(-1), starts).reshape(*x.shape[:-1], 1)


def row_sums(x: Array, y: Array = None) -> Array:
    """The sum of each row of `x`, or of `x * y`, in float32 or float64."""
    length, size = x.shape[-1], x.itemsize
    packed = x.strides[-1] == size and (y is None or y.strides[-1] == size)
    run = _DOT_RUN if packed else _RUN
    if length <= run:
        return np.vecdot(x, _ONES[x.dtype][:length] if y is None else y)[..., None]
    factors, left = [x] if y is None else [x, y], length % run
    runs = row_sums(*(t[..., left:].reshape(*x.shape[:-1], -1, run) for t in factors))
    return row_sums(runs[..., 0]) + row_sums(*(t[..., :left] for t in factors))
