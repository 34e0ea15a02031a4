"""Reductions over rows that are too long for one block."""

import tracemalloc

import numpy as np
import pytest

import phisdk
from phisdk import graph, ops

LONG = (1 << 20) + 77


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("ours", "numpy"),
    [
        (lambda x: ops.mean(x, 1), lambda x: x.mean(1)),
        (lambda x: ops.var(x.mT, 0, True), lambda x: x.var(1, ddof=1)[None]),
        (lambda x: ops.std(x[:, ::2]), lambda x: x[:, ::2].std(ddof=1)),
        (
            lambda x: ops.argmax(x.view(2, 3, -1), (0, 2)),
            lambda x: x.reshape(2, 3, -1).transpose(1, 0, 2).reshape(3, -1).argmax(1),
        ),
        (lambda x: ops.softmax(x, 1), softmax),
    ],
)
def test_values(ours, numpy):
    x = np.random.default_rng(0).normal(3, 1, (2, 3 * LONG)).astype(np.float32)
    np.testing.assert_allclose(ours(phisdk.tensor(x)).numpy(), numpy(x.astype(float)), rtol=2e-6)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("place", ["cpu", "sim"])
@pytest.mark.parametrize(("shape", "dim"), [((16 << 20,), 0), ((16 << 10, 1 << 10), 0)])
@pytest.mark.parametrize("dtype", ["int8", "bool"])
def test_a_sum_does_not_widen_its_whole_input(dtype, shape, dim, place, compiled):
    def total(x):
        return ops.sum(x, dim)

    x = ops.ones(shape, dtype, place)
    phisdk.synchronize(place)
    tracemalloc.start()
    try:
        found = (graph.compile(total) if compiled else total)(x).numpy()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (found == shape[dim]).all()
    assert peak < x.nbytes / 4
