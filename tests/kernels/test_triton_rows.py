import pytest

pytest.importorskip("triton")

import torch
from torch.nn import functional as F

from phisdk_kernels import Spec, functional, machine_for, plan_softmax
from support.kernel_checks import FLOATS, assert_close, assert_same_function, exact, fenced


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize(
    ("shape", "dim", "dtype"),
    [
        *(((5, 33), -1, dtype) for dtype in FLOATS),
        ((2, 70, 3), 1, torch.float32),
        ((2, 70_001), -1, torch.float32),
        ((), 0, torch.float32),
        ((3, 0), 1, torch.float32),
    ],
)
def test_softmax(device, name, shape, dim, dtype):
    x = fenced(*shape, dtype=dtype, device=device)
    assert_same_function(getattr(functional, name), getattr(torch, name), x, dim, slack=2)


@pytest.mark.parametrize("width", [3, 20_000])
def test_softmax_of_extreme_rows(device, width):
    x = torch.full((5, width), -torch.inf)
    x[0, -2:] = torch.tensor([1000.0, 1001.0])
    x[2, 1], x[3, 1], x[4] = torch.nan, torch.inf, -3.0
    expected = torch.softmax(exact(x), -1)
    x = x.to(device)
    assert_close(functional.softmax(x), expected)
    plan_softmax(machine_for(device), Spec.of(x), Spec.of(x), safe=True).run(x, x)
    expected[1] = 0
    assert_close(x, expected)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:] if weight is None else weight.shape, weight, bias)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [*(((2, 5, 33), dtype) for dtype in FLOATS), ((2, 17_001), torch.float32)],
)
@pytest.mark.parametrize("center", [True, False])
def test_norm_with_residual(device, shape, dtype, center):
    def ours(x, residual, weight, bias):
        if center:
            return functional.layer_norm(x, weight, bias, residual=residual)
        return functional.rms_norm(x, weight, residual=residual)

    def reference(x, residual, weight, bias):
        s = x + residual
        return layer_norm(s, weight, bias) if center else F.rms_norm(s, shape[-1:], weight, 1e-6), s

    shapes = shape, shape, shape[-1:], shape[-1:]
    assert_same_function(ours, reference, *(fenced(*s, dtype=dtype, device=device) for s in shapes))


@pytest.mark.parametrize(
    ("shape", "weight"), [((3, 4, 5), (4, 5)), ((3, 7), None), ((0, 7), (7,)), ((1, 66_000), None)]
)
def test_layer_norm_shapes(device, shape, weight):
    weight = weight and fenced(*weight, device=device)
    x = fenced(*shape, device=device)
    assert_same_function(functional.layer_norm, layer_norm, x, weight, None)


def test_norm_of_transposed_input(device):
    x, weight = fenced(40, 6, device=device).T, fenced(40, device=device)
    assert_same_function(functional.layer_norm, layer_norm, x, weight, None)


def test_norms_neither_cancel_nor_overflow(device):
    x = fenced(2, 100, device=device) + 1000
    assert_close(functional.layer_norm(x), layer_norm(exact(x), None, None), slack=20)
    large = torch.tensor([300.0, -300.0], dtype=torch.float16, device=device)
    assert functional.rms_norm(large).tolist() == [1, -1]


def test_bad_arguments_are_named():
    with pytest.raises(IndexError, match="dimension 2"):
        functional.softmax(torch.ones(2, 2), 2)
    with pytest.raises(TypeError, match="int64"):
        functional.softmax(torch.ones(2, dtype=torch.int64))
    with pytest.raises(ValueError, match="do not end the shape"):
        functional.layer_norm(torch.ones(2, 3), torch.ones(2))
