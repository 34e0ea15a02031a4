"""Random numbers."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import phisdk
import phisdk.torch
from support.torch_device import each

draws = each(
    "draw",
    rand=lambda d, **g: torch.rand(50, device=d, **g),
    randn=lambda d, **g: torch.randn(50, device=d, **g),
    randint=lambda d, **g: torch.randint(1000, (50,), device=d, **g),
    randperm=lambda d, **g: torch.randperm(50, device=d, **g),
    out=lambda d, **g: torch.rand(50, out=torch.empty(0, device=d), **g),
    normal=lambda d, **g: torch.normal(torch.zeros(50, device=d), 2.0, **g),
    bernoulli=lambda d, **g: torch.full((50,), 0.5, device=d).bernoulli(**g),
    exponential=lambda d, **g: torch.empty(50, device=d).exponential_(**g),
    multinomial=lambda d, **g: torch.ones(50, device=d).multinomial(20, **g),
    kaiming=lambda d, **g: torch.nn.init.kaiming_uniform_(torch.empty(5, 10, device=d), **g),
    poisson=lambda d, **g: torch.poisson(torch.full((50,), 9.0, device=d), **g),
    gamma=lambda d, **g: torch._standard_gamma(torch.ones(50, device=d), **g),
)
pytestmark = pytest.mark.usefixtures("with_fallback")


@draws
def test_a_seed_gives_one_stream_on_every_backend(device, second_device, draw):
    devices = device, second_device, phisdk.torch.device("cpu"), phisdk.torch.device("sim_xpu")
    torch.manual_seed(3)
    on_cpu = torch.get_rng_state()
    first, *others = [draw(each).cpu() for each in devices]
    torch.testing.assert_close(others, [first] * 3)
    assert not torch.equal(draw(device).cpu(), first)
    assert torch.equal(torch.get_rng_state(), on_cpu)
    torch.manual_seed(4)
    assert not torch.equal(draw(device).cpu(), first)


@draws
@pytest.mark.parametrize("home", ["cpu", "phi"])
def test_a_passed_generator_is_the_only_source(device, draw, home):
    generator, default = torch.Generator(home), torch.phi.get_rng_state(device)
    first, second = (draw(device, generator=g) for g in (generator.manual_seed(5), generator))
    assert not torch.equal(first, second)
    assert torch.equal(draw(device, generator=generator.manual_seed(5)), first)
    assert torch.equal(torch.phi.get_rng_state(device), default)


def halves(device):
    return torch.full((3, 4), 0.5, device=device)


@each(
    "draw",
    rand=lambda d, **out: torch.rand(3, 4, device=d, **out),
    randn=lambda d, **out: torch.randn(3, 4, device=d, **out),
    randint=lambda d, **out: torch.randint(2, 99, (3, 4), device=d, **out),
    randperm=lambda d, **out: torch.randperm(12, device=d, **out),
    normal=lambda d, **out: torch.normal(halves(d), halves(d), **out),
    bernoulli=lambda d, **out: torch.bernoulli(halves(d), **out),
    multinomial=lambda d, **out: torch.multinomial(halves(d), 3, **out),
)
def test_an_output_that_is_resized_gets_the_same_numbers(any_place, draw):
    device = phisdk.torch.device(any_place)
    torch.manual_seed(0)
    expected, state = draw(device).cpu(), torch.phi.get_rng_state(device)
    for size in (0, 2, 50):
        torch.manual_seed(0)
        out = torch.empty(size, dtype=expected.dtype, device=device)
        assert draw(device, out=out) is out
        assert torch.equal(out.cpu(), expected)
        assert torch.equal(torch.phi.get_rng_state(device), state)


@pytest.mark.parametrize(
    ("draw", "dtype"), [(torch.bernoulli, torch.bool), (torch.normal, torch.float64)]
)
def test_an_output_of_another_dtype_gets_the_same_numbers(device, draw, dtype):
    torch.manual_seed(0)
    expected = draw(halves(device)).cpu().to(dtype)
    torch.manual_seed(0)
    out = draw(halves(device), out=torch.empty(3, 4, dtype=dtype, device=device))
    assert torch.equal(out.cpu(), expected)


@each(
    "duplicate",
    state=lambda g: torch.Generator(g.device).set_state(g.get_state()),
    clone=lambda g: g.clone_state(),
    deepcopy=copy.deepcopy,
    pickle=lambda g: pickle.loads(pickle.dumps(g)),
)
@pytest.mark.parametrize("home", ["cpu", "phi"])
def test_a_generator_can_be_duplicated(device, duplicate, home):
    generator = torch.Generator(device=home).manual_seed(2**63 + 5)
    torch.rand(7, device=device, generator=generator)
    twin = duplicate(generator)
    assert isinstance(twin, torch.Generator)
    assert (twin.device.type, twin.initial_seed()) == (home, 2**63 + 5)
    assert torch.equal(*(torch.rand(7, device=device, generator=g) for g in (generator, twin)))


def test_fork_rng_restores_the_stream(device):
    with torch.random.fork_rng([device], device_type="phi"):
        first = F.dropout(torch.ones(64, device=device))
    assert torch.equal(F.dropout(torch.ones(64, device=device)), first)


def test_a_foreign_state_is_refused(device):
    with pytest.raises(ValueError, match="16 bytes"):
        torch.phi.set_rng_state(torch.get_rng_state(), device)


def test_dropout_keeps_the_mean_and_masks_the_gradient(device):
    torch.manual_seed(0)
    x = torch.ones(20_000, device=device, requires_grad=True)
    y = F.dropout(x, 0.2)
    y.sum().backward()
    assert y.unique().tolist() == [0, 1.25]
    assert y.mean().item() == pytest.approx(1, abs=0.02)
    assert torch.equal(x.grad, y)


@each(
    "make",
    normal=lambda x: torch.distributions.Normal(x, x),
    beta=lambda x: torch.distributions.Beta(x, x + 1),
    binomial=lambda x: torch.distributions.Binomial(10, x / 4),
    laplace=lambda x: torch.distributions.Laplace(x, x),
    one_hot=lambda x: torch.distributions.OneHotCategorical(x.cumsum(0)),
)
def test_distributions(device, make):
    torch.manual_seed(0)
    distribution = make(torch.ones(2, device=device))
    samples = distribution.sample((4000,))
    error = (samples.mean(0) - distribution.mean) / distribution.stddev
    assert error.abs().max().item() < 4 / 4000**0.5
