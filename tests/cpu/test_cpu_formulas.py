"""One formula with every kind of node, over random shapes, strides and axes, against NumPy."""

import math

import numpy as np
import pytest

from phisdk import ops
from phisdk.ops import scalar as s

SIZES = (1, 2, 3, 7, 16, 17, 65, 130, 300, 1100, 5000)


def scattered(rng, shape):
    """An array of `shape` in any order in memory, with gaps and repeats."""
    order, steps = rng.permutation(len(shape)), rng.choice([0, 1, 1, 1, 1, 2], len(shape))
    stored = [max(shape[dim] * steps[dim], 1) for dim in order]
    array = rng.standard_normal(stored, np.float32).transpose(np.argsort(order))
    array = array[tuple(slice(None, None, step or 1) for step in steps)]
    return ops.from_numpy(array).expand(shape)


@pytest.mark.parametrize("seed", range(150))
def test_any_geometry(seed):
    rng, shape = np.random.default_rng(seed), ()
    while not 2 <= math.prod(shape) <= 400_000:
        shape = tuple(rng.choice(SIZES, rng.integers(1, 5)).tolist())
    axes, counted = (tuple(np.flatnonzero(rng.random(len(shape)) < 0.4).tolist()) for _ in "ab")
    narrowed = tuple(n if rng.random() < 0.6 else 1 for n in shape)[rng.integers(len(shape)) :]
    x, y = scattered(rng, shape), scattered(rng, narrowed)

    def body(x, y, number):
        total, peak = s.sum(x * x), s.amax(x + y)
        chosen = s.where(y > 0, s.maximum(x, number), 0) - peak
        return (
            chosen / (total + 1),
            total,
            s.sum(y),
            s.index(counted) + (x > 9).to(s.size(()).dtype),
        )

    actual = ops.fused(body, x, y, 0.25, axes=axes, outputs=4)

    a, b = (np.broadcast_to(t.numpy().astype(np.float64), shape) for t in (x, y))
    total, peak = (a * a).sum(axes, keepdims=True), (a + b).max(axes, keepdims=True)
    sizes = [n if dim in counted else 1 for dim, n in enumerate(shape)]
    expected = [
        (np.where(b > 0, np.maximum(a, 0.25), 0) - peak) / (total + 1),
        total,
        b.sum(axes, keepdims=True),
        np.broadcast_to(np.arange(math.prod(sizes)).reshape(sizes), shape),
    ]
    for got, want in zip(actual, expected, strict=True):
        atol = 1e-5 * np.abs(want).max() + 1e-6
        assert got.shape == want.shape
        np.testing.assert_allclose(got.numpy(), want, rtol=0, atol=atol * got.dtype.is_float)
