import pytest

pytest.importorskip("triton")

import torch
import triton
from torch.nn import functional as F

from phisdk_kernels import H100, Epilogue, Spec, functional, machine_for, plan_matmul, tf32_allowed
from phisdk_kernels.matmul import Tiling
from support.kernel_checks import (
    FLOATS,
    assert_close,
    assert_same_function,
    exact,
    fence_is_intact,
    fenced,
)

ACTIVATIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def multiply(out, a, b, **options):
    plan = plan_matmul(machine_for(out.device), *map(Spec.of, (out, a, b)), **options)
    plan.run(out, a, b, None)
    assert_close(out, exact(a) @ exact(b))
    return [call.kernel.__name__ for call in plan.calls]


@pytest.mark.parametrize("dtype", FLOATS)
def test_linear_layer_with_gradients(device, dtype):
    x, weight, bias = (
        fenced(*s, dtype=dtype, device=device) for s in [(2, 9, 40), (33, 40), (33,)]
    )
    assert_same_function(functional.linear, F.linear, x, weight, bias)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5,), (5,)),
        ((3, 5), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 1, 3, 5), (2, 5, 4)),
        ((3, 1, 5), (3, 5, 1)),
        ((2, 0), (0, 3)),
        ((1, 0), (0, 3)),
        ((0, 2), (2, 3)),
        ((0, 4, 2), (0, 2, 3)),
    ],
)
def test_shapes_follow_torch(device, a, b):
    operands = fenced(*a, device=device), fenced(*b, device=device)
    assert_same_function(functional.matmul, torch.matmul, *operands)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_fused_activation(name):
    assert_same_function(
        lambda a, b, bias: functional.matmul(a, b, bias, name),
        lambda a, b, bias: ACTIVATIONS[name](a @ b + bias),
        *(fenced(7, 30), fenced(30, 9), fenced(7, 1)),
    )


def test_strided_output_changes_only_its_cells(device):
    memory = fenced(2, 20, 14, device=device)
    before = memory.clone()
    a, b = fenced(2, 7, 66, device=device)[..., 1::2], fenced(1, 33, device=device).expand(20, 33).T
    multiply(memory.mT[:, ::2], a, b)
    assert torch.equal(memory[..., 1::2], before[..., 1::2])
    assert fence_is_intact(memory)


@pytest.mark.parametrize(
    "dtype", [torch.int8, torch.uint8, torch.int32, torch.int64, torch.float64]
)
def test_other_dtypes_are_exact(device, dtype):
    most = 2**27 if dtype == torch.int64 else 100
    a, b = (torch.randint(most, shape).to(dtype) for shape in [(3, 40), (40, 5)])
    assert torch.equal(functional.matmul(a.to(device), b.to(device)).cpu(), a @ b)


@pytest.mark.parametrize(("m", "first"), [(1, "matmul_vector"), (5, "matmul_tiled")])
def test_long_k_is_split(gpu_rules, m, first):
    out, a, b = (
        fenced(*shape, dtype=torch.bfloat16, device=gpu_rules)
        for shape in [(m, 24), (m, 4104), (4104, 24)]
    )
    assert multiply(out, a, b) == [first, "matmul_sum_splits"]
    assert fence_is_intact(out)


@pytest.mark.parametrize("a_transposed", [False, True])
@pytest.mark.parametrize("b_transposed", [False, True])
def test_persistent_kernel(gpu_rules, a_transposed, b_transposed):
    def matrix(rows, columns, transposed=False):
        if transposed:
            return matrix(columns, rows).T
        return fenced(rows, columns, dtype=torch.float16, device=gpu_rules)

    out, a, b = matrix(136, 144), matrix(136, 72, a_transposed), matrix(72, 144, b_transposed)
    tiling = Tiling(128, 128, 64, 4, 3, persistent=True)
    assert multiply(out, a, b, settings=tiling) == ["matmul_persistent"]
    assert fence_is_intact(out)
    unaligned = matrix(1, 136 * 72 + 1)[0, 1:].view(136, 72)
    multiply(out, unaligned, b, settings=tiling)


@triton.jit
def scale_and_add(tile, values):
    return tile * values[1] + values[0]


@pytest.mark.parametrize("shape", [(2, 5, 7), (7,), (5, 1), ()])
def test_epilogue_operands_broadcast(device, shape):
    out, a, b, added = (fenced(*s, device=device) for s in [(2, 5, 7), (2, 5, 3), (3, 7), shape])
    epilogue = Epilogue(scale_and_add, (Spec.of(added), torch.float32))
    plan = plan_matmul(machine_for(device), *map(Spec.of, (out, a, b)), epilogue=epilogue)
    for scale in (0.5, -3.0):
        plan.run(out, a, b, None, added, scale)
        assert_close(out, exact(a) @ exact(b) * scale + exact(added))


def test_accumulates_wide(device):
    ones = torch.ones(4096, dtype=torch.bfloat16, device=device)
    assert functional.matmul(ones, ones).item() == 4096
    x = torch.full((32, 32), 1 + 2**-12, device=device)
    assert torch.equal(functional.matmul(x, torch.eye(32, device=device)), x)


def test_tf32_follows_torch():
    assert not tf32_allowed()
    torch.set_float32_matmul_precision("high")
    try:
        assert tf32_allowed()
    finally:
        torch.set_float32_matmul_precision("highest")


def test_batch_past_65535_fits_the_grid():
    spec = Spec.dense((70_000, 4, 4), torch.float16)
    assert plan_matmul(H100, spec, spec, spec).calls[0].grid == (70_000, 1, 1)


def test_bad_operands_are_named():
    with pytest.raises(ValueError, match="cannot multiply"):
        functional.matmul(torch.ones(2), torch.ones(3))
    with pytest.raises(TypeError, match="one dtype"):
        functional.matmul(torch.ones(2), torch.ones(2).half())
    with pytest.raises(ValueError, match="bias has shape"):
        functional.matmul(torch.ones(2, 2), torch.ones(2, 2), torch.ones(3))
    with pytest.raises(ValueError, match="unknown activation"):
        functional.matmul(torch.ones(2, 2), torch.ones(2, 2), activation="swish")
