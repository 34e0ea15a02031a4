"""Running one PyTorch program on a phi device and on the CPU, or in a process of its own."""

import gc
import subprocess
import sys
import textwrap

import pytest
import torch
from torch.utils._pytree import tree_leaves

import phisdk


def assert_like_cpu(program, device, **tolerance):
    """`program(device)` leaves its tensors on the device, and gives what the CPU gives."""
    expected = tree_leaves(program(torch.device("cpu")))
    actual = tree_leaves(program(device))
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, torch.Tensor):
            assert ours.device == device
            torch.testing.assert_close(ours.cpu(), theirs, equal_nan=True, **tolerance)
        else:
            assert ours == theirs


def each(name, **cases):
    """Parametrize a test over named cases."""
    return pytest.mark.parametrize(name, cases.values(), ids=list(cases))


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def allocated(place):
    gc.collect()
    return phisdk.memory_stats(place).allocated


def run_python(code, *arguments, **options):
    """What a fresh interpreter prints. It must exit cleanly, with nothing on stderr."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


def core_overloads():
    names = [name.partition("::") for name in torch._C._dispatch_get_all_op_names()]
    parts = [name.partition(".") for space, _, name in names if space == "aten"]
    found = [getattr(getattr(torch.ops.aten, op), form or "default") for op, _, form in parts]
    return [op for op in found if torch.Tag.core in op.tags]
