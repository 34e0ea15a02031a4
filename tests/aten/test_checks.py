"""A device refuses what the CPU refuses. The `bad-arguments` suite of op_db has the rest."""

import math

import pytest

torch = pytest.importorskip("torch")

import phisdk
import phisdk.torch
from support.torch_device import each, noise

F = torch.nn.functional


def assert_refused(function, compiled, device, arguments, message):
    with pytest.raises(RuntimeError):
        function(*map(torch.tensor, arguments))
    with pytest.raises(RuntimeError, match=message):
        compiled(*(torch.tensor(x).to(device) for x in arguments)).cpu()


def test_binary_cross_entropy_takes_probabilities(prepared, device):
    def first_loss(x, target):
        return F.binary_cross_entropy(x, target, reduction="none")[0] * 2

    compiled, good = prepared(first_loss), [0.25, 1.0]
    for bad in ([0.5, 255.0], [0.5, -0.1], [0.5, math.nan]):
        for arguments in ((good, bad), (bad, good)):
            assert_refused(first_loss, compiled, device, arguments, "between 0 and 1")
    x = torch.tensor(good)
    torch.testing.assert_close(compiled(x.to(device), x.to(device)).cpu(), first_loss(x, x))


def test_a_check_survives_the_split_into_forward_and_backward(prepared):
    device = phisdk.torch.device("sim")
    x, loss = torch.tensor([0.5], device=device), prepared(F.binary_cross_entropy)
    loss(x.requires_grad_(), torch.ones_like(x)).backward()
    assert x.grad.tolist() == [-2]
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        loss(x, torch.full_like(x, 255)).item()


@pytest.mark.parametrize("count", [1, 4])
def test_multinomial_takes_a_distribution(count, prepared, device):
    def draw(weights):
        return torch.multinomial(weights, count, True)

    compiled = prepared(draw)
    for bad in ([0.0, 0.0, 0.0], [1.0, math.nan, 1.0], [1.0, -1.0, 1.0], [math.inf, 1.0, 1.0]):
        assert_refused(draw, compiled, device, [[[1.0, 1.0, 1.0], bad]], "probabilities")
    weights = torch.tensor([[0.0, 0.0, 2.0], [3.0, 0.0, 0.0]])
    assert compiled(weights.to(device)).tolist() == [[2] * count, [0] * count]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (torch.bernoulli, "probabilities"),
        (lambda x: torch.normal(x, x), "std"),
        (lambda x: torch._assert_async(x.min() > 0, "my own words") or x + 1, "my own words"),
        (lambda x: x.masked_scatter(x > 0, x[:0]), "source"),
    ],
)
def test_other_checks_of_values(function, message, prepared):
    assert_refused(function, prepared(function), phisdk.torch.device("sim"), [[0.5, -1.0]], message)


def test_checks_of_values_do_not_wait():
    x = noise(3, 4).sigmoid().to(phisdk.torch.device("sim"))
    with phisdk.trace() as trace:
        F.binary_cross_entropy(x, x), x.multinomial(2), x.bernoulli(), torch.normal(x, x)
    assert trace.transfers == 0


@each(
    "function",
    add=lambda x: torch.add(x, x, alpha=300),
    add_in_place=lambda x: x.add_(1, alpha=-129),
    sub=lambda x: torch.sub(x, x, alpha=-128),
    addcmul=lambda x: torch.addcmul(x, x, x, value=300),
    addmm=lambda x: torch.addmm(x, x, x, beta=300),
    index_add=lambda x: x.index_add(0, x[0].long() - 1, x, alpha=300),
    clamp=lambda x: x.float().clamp(max=1e39),
)
def test_a_scalar_that_the_dtype_cannot_hold_is_refused(function, prepared):
    x = torch.ones(1, 1, dtype=torch.int8)
    with pytest.raises(RuntimeError, match="overflow"):
        function(x)
    with pytest.raises(RuntimeError, match="overflow"):
        prepared(function)(x.to(phisdk.torch.device("sim")))


def test_a_warm_plan_checks_each_alpha(any_place):
    x = phisdk.ops.ones(2, "int8", any_place)
    assert phisdk.ops.sub(x, x, alpha=128).tolist() == [-127, -127]
    assert phisdk.ops.add(x, x, alpha=126).tolist() == [127, 127]
    with pytest.raises(phisdk.errors.InvalidArgumentError, match="overflow"):
        phisdk.ops.add(x, x, alpha=128)


@each(
    "function",
    hardswish=lambda x: F.hardswish(x.long()),
    mse_loss=lambda x: F.mse_loss(x.long(), x.long()),
    lerp=lambda x: torch.lerp(x, x.double(), 0.5),
    cross=lambda x: torch.linalg.cross(x, x.double()),
    beta=lambda x: F.smooth_l1_loss(x, x, beta=-1.0),
    alpha=lambda x: torch.add(x, x, alpha=True),
)
def test_a_refusal_is_no_fallback(function):
    with pytest.raises(RuntimeError):
        function(noise(3))
    with phisdk.config(fallback="error"), pytest.raises(RuntimeError) as refusal:
        function(noise(3).to(phisdk.torch.device("sim")))
    assert not isinstance(refusal.value, phisdk.errors.FallbackError)
