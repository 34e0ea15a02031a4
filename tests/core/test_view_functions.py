import numpy as np
import pytest

import phisdk
from phisdk import ops

torch = pytest.importorskip("torch")
VALUES = np.arange(30.0).reshape(2, 1, 3, 5)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("reshape", [(5, -1)]),
        ("flatten", [1]),
        ("permute", [(3, 0, 2, 1)]),
        ("transpose", [0, -1]),
        ("squeeze", []),
        ("squeeze", [0]),
        ("unsqueeze", [-2]),
        ("broadcast_to", [(4, 2, 2, 3, 5)]),
        ("narrow", [-1, 1, 3]),
        ("split", [2, -1]),
        ("split", [[1, 0, 2], 2]),
    ],
)
def test_they_match_pytorch_and_run_nothing(name, args):
    x = phisdk.tensor(VALUES, "sim")
    with phisdk.trace() as trace:
        ours = getattr(ops, name)(x, *args)
    theirs = getattr(torch, name)(torch.tensor(VALUES), *args)
    pairs = zip(ours, theirs, strict=True) if name == "split" else [(ours, theirs)]
    assert all(a.shape == b.shape and a.tolist() == b.tolist() for a, b in pairs)
    assert not trace.launches


def test_transposing_and_formatting():
    x = phisdk.tensor(VALUES, "sim")
    assert x.T.tolist() == VALUES.T.tolist()
    assert f"{x[1, 0, 2, 4]:.2f}" == "29.00"
