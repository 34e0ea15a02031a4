"""Shared by the tests of compiled programs."""

import numpy as np
import torch

import phisdk
import phisdk.graph
from phisdk.graph.summary import Launch


def randn(*shapes, seed=0):
    source = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=source) for shape in shapes]


def native(tensors, place="sim"):
    return [phisdk.tensor(x.numpy(), place) for x in tensors]


def assert_close(got, want, tolerance=1e-4):
    if isinstance(want, torch.Tensor):
        got, want = [got], [want]
    for mine, theirs in zip(got, want, strict=True):
        mine = mine.detach().cpu().float() if isinstance(mine, torch.Tensor) else mine
        assert tuple(mine.shape) == tuple(theirs.shape)
        expected = theirs.detach().float().numpy()
        np.testing.assert_allclose(mine.numpy(), expected, rtol=tolerance, atol=tolerance)


def launched(function, *inputs):
    """The result of a call, and the ops that its programs launch."""
    with phisdk.graph.explain() as explanation:
        result = function(*inputs)
    steps = [step for program in explanation.programs for step in program.steps]
    return result, [step.op for step in steps if isinstance(step, Launch)]


def compiled(function, **options):
    return torch.compile(function, backend="phisdk", **options)
