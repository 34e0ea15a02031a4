import pytest

pytest.importorskip("triton")

import torch
from torch.nn import functional as F

from phisdk_kernels import functional
from support.kernel_checks import (
    FLOATS,
    assert_close,
    assert_same_function,
    exact,
    fence_is_intact,
    fenced,
)


def cross_entropy(logits, target, ignored, reduction, smoothing):
    options = {"ignore_index": ignored, "reduction": reduction, "label_smoothing": smoothing}
    return F.cross_entropy(logits, target, **options)


@pytest.mark.parametrize(
    ("shape", "dtype", "reduction", "smoothing"),
    [
        *(((7, 33), dtype, "mean", 0.0) for dtype in FLOATS),
        ((3, 70_001), torch.float32, "none", 0.1),
        ((2, 5, 3, 4), torch.float32, "sum", 0.2),
        ((0, 5), torch.float32, "sum", 0.0),
    ],
)
def test_cross_entropy(device, shape, dtype, reduction, smoothing):
    logits = fenced(*shape, dtype=dtype, device=device)
    target = torch.randint(shape[1], (shape[0], *shape[2:]), device=device)
    target[:1] = -100
    arguments = logits, target, -100, reduction, smoothing
    assert_same_function(functional.cross_entropy, cross_entropy, *arguments)


def test_cross_entropy_of_extreme_logits(device):
    logits = torch.tensor([[1000.0, 1001.0, -torch.inf], [-5e4, -5e4, -5e4]], device=device)
    arguments = logits, torch.tensor([0, 2], device=device), 1, "none", 0.0
    assert_same_function(functional.cross_entropy, cross_entropy, *arguments)


@pytest.mark.parametrize("target", [3, -1, 2**32])
def test_bad_target_raises(device, target):
    with pytest.raises(IndexError, match="outside the 3 classes"):
        functional.cross_entropy(
            fenced(2, 3, device=device), torch.tensor([0, target], device=device)
        )


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("pairs", "dtype"), [(1, torch.float32), (12, torch.bfloat16)])
def test_rotary(device, interleaved, pairs, dtype):
    x = fenced(2, 5, 3, 2 * pairs, dtype=dtype, device=device).transpose(1, 2)
    angles = torch.randn(5, pairs)
    cos, sin = angles.cos().to(device), angles.sin().to(device)

    def as_complex(x):
        a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        turned = torch.view_as_real(torch.complex(a, b) * (1j * angles.double()).exp())
        return (turned if interleaved else turned.mT).flatten(-2)

    assert_same_function(lambda x: functional.rotary(x, cos, sin, interleaved), as_complex, x)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["silu", "gelu"])
def test_gated_halves_of_one_projection(device, dtype, name):
    assert_same_function(
        lambda x: functional.gated(*x.chunk(2, -1), name),
        lambda x: getattr(F, name)(x[:, :1030]) * x[:, 1030:],
        fenced(3, 2060, dtype=dtype, device=device),
    )


def test_activations_stay_finite(device):
    x = torch.tensor([-1e4, -100.0, -12.0, 0.0, 12.0, 100.0, 1e4], device=device)
    assert_same_function(
        lambda x, y: functional.gated(x, y, "gelu_tanh"),
        lambda x, y: F.gelu(x, approximate="tanh") * y,
        *(x, torch.ones_like(x)),
    )


def test_adamw_follows_torch(device):
    parameters = [fenced(*shape, device=device) for shape in [(20_000,), (), (0,), (3, 5), (4096,)]]
    parameters += [
        fenced(4, 6, device=device).T,
        fenced(4, 6, device=device)[:, 1::2],
        fenced(50, dtype=torch.bfloat16, device=device),
    ]
    copies = [exact(x).clone() for x in parameters]
    settings = {"lr": 0.1, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.2}
    optimizer = torch.optim.AdamW(copies, **settings)
    moments = [[torch.zeros_like(x, dtype=torch.float32) for x in parameters] for _ in range(2)]
    for step in (1, 2, 3):
        gradients = [fenced(*x.shape, dtype=x.dtype, device=device) for x in parameters]
        for copy, gradient in zip(copies, gradients, strict=True):
            copy.grad = exact(gradient)
        functional.adamw(parameters, gradients, *moments, step, **settings)
        optimizer.step()
    for parameter, copy, first, second in zip(parameters, copies, *moments, strict=True):
        assert_close(parameter, copy)
        assert_close(first, optimizer.state[copy]["exp_avg"])
        assert_close(second, optimizer.state[copy]["exp_avg_sq"])
        assert fence_is_intact(parameter)


def test_autograd_notices_an_adamw_step():
    x = torch.ones(3, requires_grad=True)
    y = (x * x).sum()
    functional.adamw([x], [torch.ones(3)], [torch.zeros(3)], [torch.zeros(3)], 1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.backward()


def test_a_refused_adamw_step_changes_nothing():
    lists = [[torch.ones(2), torch.ones(2, dtype=torch.int32)] for _ in range(4)]
    with pytest.raises(TypeError, match="int32"):
        functional.adamw(*lists, 1)
    assert lists[0][0].tolist() == [1, 1]
