"""Kernels that others wrote for GPUs, unchanged, forward and backward."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("liger_kernel")

from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.rope import LigerRopeFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction

import phisdk
from support.kernel_checks import assert_same_function

F = torch.nn.functional
pytestmark = pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)]
)


def check(device, ours, reference, *inputs):
    def on_copies(*tensors):  # Liger overwrites its inputs and its gradients.
        results = ours(*(x.clone() for x in tensors))
        return tuple(y * 1 for y in results) if isinstance(results, tuple) else results * 1

    with phisdk.config(fallback="error"), phisdk.trace() as trace:
        assert_same_function(on_copies, reference, *(x.to(device) for x in inputs), slack=2)
    assert any("kernel" in name or "rope" in name for name in trace.launches)


def test_rms_norm(device, dtype):
    check(
        device,
        lambda x, weight: LigerRMSNormFunction.apply(x, weight, 1e-6),
        lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6),
        torch.randn(3, 7, 200, dtype=dtype),
        torch.randn(200, dtype=dtype),
    )


def test_rope(device, dtype):
    angles = torch.randn(1, 9, 12).repeat(1, 1, 2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)

    def rotated(x):
        return x * cos + torch.cat([-x[..., 12:], x[..., :12]], -1) * sin

    check(
        device,
        lambda q, k: LigerRopeFunction.apply(q, k, cos.to(device), sin.to(device)),
        lambda q, k: (rotated(q), rotated(k)),
        torch.randn(2, 6, 9, 24, dtype=dtype),
        torch.randn(2, 3, 9, 24, dtype=dtype),
    )


def test_swiglu(device, dtype):
    gate, up = torch.randn(2, 5, 300, dtype=dtype)
    check(device, LigerSiLUMulFunction.apply, lambda gate, up: F.silu(gate) * up, gate, up)


def test_cross_entropy(device, dtype):
    target = torch.tensor([3, -100, 1200, 0, 77])
    check(
        device,
        lambda x: LigerCrossEntropyFunction.apply(x, target.to(device), None, -100, 0.0, 0.1)[0],
        lambda x: F.cross_entropy(x, target, label_smoothing=0.1),
        torch.randn(5, 1201, dtype=dtype),
    )
