"""Ops that have one written kernel on a GPU and a decomposition elsewhere, against PyTorch."""

import itertools

import pytest

torch = pytest.importorskip("torch")

import phisdk
from phisdk import ops
from support.gpu_places import PLACES
from support.interop import assert_matches, to_phisdk

F = torch.nn.functional
TOLERANCES = {
    torch.float32: {"rtol": 1e-4, "atol": 1e-5},
    torch.bfloat16: {"rtol": 2e-2, "atol": 2e-2},
}
pytestmark = pytest.mark.parametrize("place", ["cpu", *PLACES], indirect=True)
dtypes = pytest.mark.parametrize("dtype", TOLERANCES)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def run(place, kernel, op, *args, **options):
    args = to_phisdk(list(args), place)
    if place != "cpu":
        assert phisdk.explain(op, *args, **options).as_dict()["kernel"] == kernel
    return op(*args, **options)


@dtypes
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary(place, dtype, interleaved):
    x, angles = torch.randn(2, 5, 3, 12).to(dtype), torch.randn(5, 6)
    by_head = x.float().transpose(1, 2)
    pairs = (by_head[..., ::2], by_head[..., 1::2]) if interleaved else by_head.chunk(2, -1)
    turned = torch.complex(*pairs) * torch.polar(torch.ones(()), angles)
    expected = torch.stack([turned.real, turned.imag], -1 if interleaved else -2).flatten(-2)
    ours = to_phisdk(x, place).transpose(1, 2)
    found = run(place, "triton_rotary", ops.rotary, ours, angles.cos(), angles.sin(), interleaved)
    assert_matches(found, expected.to(dtype), **TOLERANCES[dtype])


@dtypes
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("silu", F.silu), ("relu", F.relu), ("gelu", F.gelu),
        ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh")),
    ],
)  # fmt: skip
def test_gated_halves_of_one_projection(place, dtype, name, function):
    x = torch.randn(3, 1200).to(dtype)
    ours, (gate, up) = to_phisdk(x, place), x.float().chunk(2, -1)
    found = run(place, "triton_gated", ops.gated, ours[:, :600], ours[:, 600:], name)
    assert_matches(found, (function(gate) * up).to(dtype), **TOLERANCES[dtype])


@dtypes
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_within_sequences(place, dtype, is_causal):
    offsets = (0, 3, 3, 70, 71)
    q, (k, v) = torch.randn(71, 4, 16).to(dtype), torch.randn(2, 71, 2, 16).to(dtype)
    expected = [
        F.scaled_dot_product_attention(
            *(x[a:b].float().transpose(0, 1) for x in (q, k, v)),
            is_causal=is_causal,
            enable_gqa=True,
        ).transpose(0, 1)
        for a, b in itertools.pairwise(offsets)
    ]
    ragged = [phisdk.LoDTensor(x, [offsets]) for x in to_phisdk([q, k, v], place)]
    found = ops.sequence_attention(*ragged, is_causal)
    assert found.lod == (offsets,)
    assert_matches(found.tensor, torch.cat(expected).to(dtype), **TOLERANCES[dtype])
    run(place, "triton_attention", ops.ragged_attention, q, k, v, offsets, offsets, is_causal)


@pytest.mark.parametrize("offsets", [(), (1, 4), (0, 3), (0, 5, 4)])
def test_offsets_that_do_not_cover_the_tokens_are_refused(place, offsets):
    x = ops.empty((4, 1, 8), place=place)
    with pytest.raises(phisdk.errors.InvalidArgumentError, match="rise from 0 to 4"):
        ops.ragged_attention(x, x, x, offsets, offsets)


@dtypes
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_cross_entropy_and_its_gradient(place, dtype, smoothing):
    logits, upstream = (3 * torch.randn(6, 333)).to(dtype), torch.randn(6)
    target = torch.tensor([0, 332, -100, 7, 7, 100])
    leaf = logits.float().detach().requires_grad_()
    expected = F.cross_entropy(leaf, target, reduction="none", label_smoothing=smoothing)
    expected.backward(upstream)
    loss, *saved = run(
        place, "triton_cross_entropy", ops.cross_entropy_rows, logits, target, -100, smoothing
    )
    assert_matches(loss, expected.detach(), **TOLERANCES[torch.float32])
    arguments = upstream, logits, target, *saved, -100, smoothing
    gradient = run(place, "triton_cross_entropy_backward", ops.cross_entropy_backward, *arguments)
    assert_matches(gradient, leaf.grad.to(dtype), **TOLERANCES[dtype])
    mean = ops.cross_entropy(*to_phisdk([logits, target], place), label_smoothing=smoothing)
    assert_matches(mean, (expected.detach().sum() / 5).to(dtype), **TOLERANCES[dtype])


@pytest.mark.parametrize("bad", [4, -1])
def test_a_bad_target_raises_and_leaves_the_device_usable(place, bad):
    logits, target = ops.zeros((2, 4), place=place), phisdk.tensor([1, bad], place)
    with pytest.raises(IndexError, match="out of bounds"):
        ops.cross_entropy(logits, target).item()
    assert ops.cross_entropy(logits[:1], target[:1]).item() == pytest.approx(1.3862944)


def test_adamw_with_a_step_for_each_parameter(place):
    shapes, settings = [(5000,), (3, 7), ()], {"lr": 0.1, "eps": 1e-6, "weight_decay": 0.3}
    theirs = [torch.randn(shape) for shape in shapes]
    grads, firsts = ([torch.randn(shape) for shape in shapes] for _ in range(2))
    seconds, steps = [torch.rand(shape) for shape in shapes], [*torch.tensor([1.0, 2.0, 900.0])]
    ours = to_phisdk([theirs, grads, firsts, seconds, steps], place)
    run(place, "triton_adamw", ops.adamw_, *ours, beta1=0.8, **settings)
    torch._fused_adamw_(
        theirs, grads, firsts, seconds, [], steps,
        beta1=0.8, beta2=0.999, amsgrad=False, maximize=False, **settings,
    )  # fmt: skip
    for found, expected in zip(ours, (theirs, grads, firsts, seconds), strict=False):
        for pair in zip(found, expected, strict=True):
            assert_matches(*pair, **TOLERANCES[torch.float32])
