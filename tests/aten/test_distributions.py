"""Random ops follow their distributions. The op database can only compare their shapes."""

import math

import pytest
from scipy import stats

torch = pytest.importorskip("torch")

import phisdk
import phisdk.torch

COUNT, UNLIKELY = 20_000, 1e-4


@pytest.fixture
def x():
    device = phisdk.torch.device("sim")
    torch.manual_seed(0)
    with phisdk.config(fallback="error"):
        yield torch.zeros(COUNT, device=device)


CONTINUOUS = {
    "uniform_": (lambda x: x.uniform_(-2, 3), stats.uniform(-2, 5)),
    "rand_like": (lambda x: torch.rand_like(x, dtype=torch.float64), stats.uniform()),
    "normal_": (lambda x: x.normal_(1, 3), stats.norm(1, 3)),
    "normal": (lambda x: torch.normal(x + 1, x + 2), stats.norm(1, 2)),
    "randn": (lambda x: torch.randn(COUNT, device=x.device), stats.norm()),
    "exponential_": (lambda x: x.exponential_(4), stats.expon(0, 1 / 4)),
    "cauchy_": (lambda x: x.cauchy_(1, 2), stats.cauchy(1, 2)),
    "log_normal_": (lambda x: x.log_normal_(1, 0.5), stats.lognorm(0.5, 0, math.e)),
    "trunc_normal_": (lambda x: torch.nn.init.trunc_normal_(x, a=-1, b=2), stats.truncnorm(-1, 2)),
}


@pytest.mark.parametrize(("draw", "distribution"), CONTINUOUS.values(), ids=CONTINUOUS)
def test_continuous(x, draw, distribution):
    assert stats.kstest(draw(x).cpu().numpy(), distribution.cdf).pvalue > UNLIKELY


def weights(x):
    return x.new_tensor([1, 0, 3, 4])


SHARES = [1 / 8, 0, 3 / 8, 1 / 2]
DISCRETE = {
    "bernoulli_": (lambda x: x.bernoulli_(0.2), [0.8, 0.2]),
    "bernoulli": (lambda x: torch.bernoulli(x + 0.7), [0.3, 0.7]),
    "dropout": (lambda x: torch.nn.functional.dropout(x + 0.75, 0.25).round(), [0.25, 0.75]),
    "randint": (lambda x: torch.randint(-2, 3, (COUNT,), device=x.device) + 2, [0.2] * 5),
    "random_ of bool": (lambda x: x.bool().random_(), [0.5] * 2),
    "random_ of int64": (lambda x: x.long().random_() >> 61, [0.25] * 4),
    "low bits of int64": (lambda x: x.long().random_(-(2**63), None) & 3, [0.25] * 4),
    "geometric_": (lambda x: x.geometric_(0.5).clamp(max=3), [0, 0.5, 0.25, 0.25]),
    "multinomial": (lambda x: weights(x).multinomial(COUNT, True), SHARES),
    "one of each row": (lambda x: weights(x).expand(COUNT, 4).multinomial(1), SHARES),
    "first of several": (lambda x: weights(x).expand(COUNT, 4).multinomial(3)[:, 0], SHARES),
    "randperm": (lambda x: torch.randperm(4 * COUNT, device=x.device)[:COUNT] // COUNT, [0.25] * 4),
}


@pytest.mark.parametrize(("draw", "shares"), DISCRETE.values(), ids=DISCRETE)
def test_discrete(x, draw, shares):
    counts = draw(x).cpu().long().flatten().bincount().tolist()
    for count, share in zip(counts, shares, strict=True):
        assert stats.binomtest(count, COUNT, share).pvalue > UNLIKELY


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_narrow_uniform_never_rounds_up_to_one(x, dtype):
    assert 0.99 < torch.rand_like(x, dtype=dtype).max().item() < 1
