"""What compiled kernels need of a device: memory, work items and launches."""

import sys

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import phisdk
import phisdk.torch
from phisdk import ops
from phisdk.codegen.compiler import Compiled
from support.compiling import open_place
from support.installing import python
from support.programs import assert_close, compiled, launched, native, randn

F = torch.nn.functional
LONG = 1 << 18


def extra_bytes(place, function, *inputs):
    """The peak of what the function holds beyond its inputs and its result, and the result."""
    pytest.importorskip("triton")
    device = phisdk.torch.device(open_place(place))
    moved = [x.to(device) for x in inputs]
    torch.phi.reset_peak_memory_stats(device)
    before = torch.phi.memory_allocated(device)
    result = function(*moved)
    extra = torch.phi.max_memory_allocated(device) - before - result.nbytes
    assert_close(result, function(*inputs), 1e-3)
    return extra, result


@pytest.mark.parametrize("place", ["cc", "opencl"])
def test_a_convolution_needs_at_most_twice_its_result(place):
    inputs = randn((1, 64, 56, 56), (64, 64, 3, 3))
    extra, result = extra_bytes(place, lambda x, w: F.conv2d(x, w, padding=1), *inputs)
    assert extra <= 2 * result.nbytes


@pytest.mark.parametrize("place", ["cc", "opencl"])
def test_attention_never_holds_its_scores(place):
    inputs = randn(*[(1, 1, 2050, 16)] * 3)
    extra, result = extra_bytes(place, F.scaled_dot_product_attention, *inputs)
    assert extra <= 2 * result.nbytes  # The scores are 128 times the result.


def _histogram(x):
    index = ops.mul(ops.abs(x), 2).astype("int64")
    return ops.scatter_add(ops.zeros((64,), place=x.place), 0, index, ops.ones_like(x))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: ops.cumsum(x, 0), lambda x: x.cumsum(0)),
        (lambda x: ops.sort(x, 0)[0], np.sort),
        (lambda x: ops.topk(x, 5)[0], lambda x: np.sort(x)[:-6:-1]),
        (_histogram, lambda x: np.bincount((abs(x) * 2).astype(int), minlength=64)),
    ],
    ids=["cumsum", "sort", "topk", "scatter"],
)
def test_one_long_row_is_shared_among_workgroups(ours, theirs, monkeypatch):
    place, launches, geometry = open_place("opencl_groups"), [], Compiled.geometry

    def recording(kernel, grid, work):
        result = geometry(kernel, grid, work)
        launches.append((result.items, grid[0] * grid[1] * grid[2] * work))
        return result

    monkeypatch.setattr(Compiled, "geometry", recording)
    x = np.random.default_rng(0).integers(-9, 9, LONG).astype(np.float32)
    with phisdk.config(fallback="error"):
        np.testing.assert_array_equal(ours(phisdk.tensor(x, place)).numpy(), theirs(x))
    assert min(groups for groups, work in launches if work > LONG // 2) >= 16


ROWS = torch.tensor([2, 0, 3, 2])
INDEXED = {
    "embedding": lambda x, rows: F.embedding(rows, x).tanh() + 1,
    "gather": lambda x, rows: x.gather(0, rows[:, None].expand(4, 6)) * 2,
    "pad": lambda x, rows: F.pad(x, (1, 2), value=3.0).exp(),
    "flip": lambda x, rows: x.flip(1) * x,
    "cat": lambda x, rows: torch.cat([x, x[:1]]).sigmoid(),
    "around a matmul": lambda x, rows: (x.exp() @ x.T).relu() + 1,
}


@pytest.fixture
def cc():
    torch.compiler.reset()
    return phisdk.torch.device(open_place("cc"))


@pytest.mark.parametrize("name", INDEXED)
def test_indexed_loads_fuse(cc, name):
    (x,) = randn((4, 6))
    result, names = launched(compiled(INDEXED[name]), x.to(cc), ROWS.to(cc))
    assert_close(result, INDEXED[name](x, ROWS))
    assert len(names) == 1, names


def test_fusion_does_not_bypass_a_written_matmul():
    pytest.importorskip("triton")
    (x,) = randn((64, 64))
    program = phisdk.graph.compile(lambda a: ops.relu(a @ a + 1))
    result, names = launched(program, *native([x], "gpu_interp"))
    assert_close(result, (x @ x + 1).relu(), 1e-3)
    assert names == ["fused_matmul"]


def test_a_fused_gather_still_checks_its_indices(cc):
    (x,) = randn((4, 6))
    with pytest.raises(IndexError):
        compiled(INDEXED["embedding"])(x.to(cc), (ROWS + 1).to(cc)).cpu()


_WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import phisdk, phisdk.torch, torch
F, device = torch.nn.functional, phisdk.torch.device("cc")
x, w = torch.randn(1, 4, 9, 8), torch.randn(4, 4, 3, 3)
def model(x, w):
    y = F.conv2d(x, w, padding=1)
    return F.scaled_dot_product_attention(y, x, x)
with phisdk.config(fallback="error"):
    result = model(x.to(device), w.to(device)).cpu()
torch.testing.assert_close(result, model(x, w), atol=1e-4, rtol=0)
"""


def test_convolution_and_attention_run_without_triton(cc):
    done = python("-c", _WITHOUT_TRITON, path=sys.path)
    assert done.returncode == 0, done.stderr
