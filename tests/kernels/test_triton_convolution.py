import pytest

pytest.importorskip("triton")

import torch
import triton
from torch.nn import functional as F

from phisdk_kernels import Epilogue, Spec, Window, functional, machine_for, plan_conv2d
from support.kernel_checks import (
    FLOATS,
    assert_close,
    assert_same_function,
    exact,
    fence_is_intact,
    fenced,
)


def nhwc(n, c, h, w, **options):
    return fenced(n, h, w, c, **options).permute(0, 3, 1, 2)


@pytest.mark.parametrize("dtype", FLOATS)
def test_channels_last(device, dtype):
    options = {"dtype": dtype, "device": device}
    x, weight = nhwc(2, 64, 5, 7, **options), nhwc(24, 64, 3, 2, **options)
    assert_same_function(functional.conv2d, F.conv2d, x, weight, fenced(24, **options), 1, 1)


@pytest.mark.parametrize("make", [fenced, nhwc])
@pytest.mark.parametrize(
    ("image", "weight", "window"),
    [
        ((2, 3, 9, 8), (5, 3, 3, 2), ((2, 3), (1, 2), (2, 1), 1)),
        ((1, 6, 5, 4), (4, 3, 2, 2), (1, 0, 1, 2)),
        ((2, 5, 6, 7), (5, 1, 3, 3), (2, 1, 1, 5)),
        ((1, 2, 4, 4), (6, 1, 2, 1), (1, 0, 1, 2)),
        ((3, 4, 1, 1), (2, 4, 1, 1), (1, 0, 1, 1)),
        ((1, 2, 30, 31), (2, 2, 1, 1), (1, 0, 1, 1)),
        ((0, 2, 4, 4), (3, 2, 2, 2), (1, 0, 1, 1)),
    ],
    ids=["strided", "grouped", "depthwise", "multiplied", "point", "split", "empty"],
)
def test_windows(device, make, image, weight, window):
    x, weight = make(*image, device=device), make(*weight, device=device)
    assert_same_function(functional.conv2d, F.conv2d, x, weight, None, *window)


@triton.jit
def add_operand(tile, values):
    return tile + values[0]


def test_fused_ending_into_a_strided_output(device):
    memory = fenced(2, 6, 4, 9, device=device)
    before, out = memory.clone(), memory[..., 1:5]
    x, weight, bias, added = (
        fenced(*s, device=device) for s in [(2, 4, 5, 5), (6, 2, 2, 2), (6,), (2, 6, 4, 4)]
    )
    plan = plan_conv2d(
        machine_for(device),
        *map(Spec.of, (out, x, weight, bias)),
        window=Window(groups=2),
        activation="relu",
        epilogue=Epilogue(add_operand, (Spec.of(added),)),
    )
    plan.run(out, x, weight, bias, added)
    expected = exact(before)
    expected[..., 1:5] = F.conv2d(*map(exact, (x, weight, bias)), groups=2).relu() + exact(added)
    assert_close(memory, expected)
    assert fence_is_intact(memory)


def test_transposed_with_output_padding(device):
    x, weight, bias = (fenced(*s, device=device) for s in [(2, 4, 3, 5), (4, 3, 3, 2), (6,)])
    expected = F.conv_transpose2d(*map(exact, (x, weight, bias)), 2, 1, (1, 0), 2)
    tensors = fenced(*expected.shape, device=device), x, weight, bias
    window = Window((2, 2), (1, 1), groups=2)
    plan = plan_conv2d(machine_for(device), *map(Spec.of, tensors), window=window, transposed=True)
    plan.run(*tensors)
    assert_close(tensors[0], expected)


def test_bad_arguments_are_named():
    x = torch.ones(1, 4, 3, 3)
    with pytest.raises(ValueError, match="groups of channels"):
        functional.conv2d(x, torch.ones(2, 3, 1, 1))
    with pytest.raises(ValueError, match="does not fit"):
        functional.conv2d(x, torch.ones(2, 4, 4, 4))
    with pytest.raises(ValueError, match="cannot convolve"):
        functional.conv2d(x, x, stride=0)
