"""Unusual but valid PyTorch programs, compiled."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from phisdk.torch.compile.random import stream_of
from support.programs import assert_close, compiled, randn
from support.torch_device import each


@pytest.fixture
def device(phi, any_place):
    """The `cpu` backend is reached through plain tensors."""
    return torch.device("cpu") if any_place == "cpu" else phi(any_place)


def value_and_gradient(function, x):
    x = x.detach().requires_grad_()
    y = function(x)
    return y, *torch.autograd.grad(y.square().sum(), x)


@each(
    "function", slice=lambda x: x[:, 1:] * 2, pad=lambda x: F.pad(x[..., None], (1, 1), "circular")
)
def test_a_view_into_an_empty_tensor_has_a_gradient(device, function):
    x = torch.ones(0, 3)
    got = value_and_gradient(compiled(function), x.to(device))
    assert_close(got, value_and_gradient(function, x))


def test_the_result_of_attention_can_be_written_to(device):
    def function(q):
        y = F.scaled_dot_product_attention(q, q, q)
        y += q
        return y

    (q,) = randn((2, 3, 8))
    assert_close(
        value_and_gradient(compiled(function), q.to(device)), value_and_gradient(function, q)
    )


@each("function", kernel=lambda x: (x + 1).sin(), decomposition=lambda x: x.cumprod(0).flip(0))
@pytest.mark.parametrize("place", ["cpu", "gpu_interp"])
def test_a_result_on_plain_tensors_can_be_resized(phi, place, function):
    pytest.importorskip("triton" if place == "gpu_interp" else "phisdk")
    (x,) = randn((4,))
    result = compiled(function, options={"place": place})(x)
    assert_close(result.resize_(4096)[:4], function(x))


@each(
    "noisy",
    dropout=lambda x: F.dropout(x, 0.5),
    factory=lambda x: x * torch.rand(x.shape, device=x.device),
    twice=lambda x: F.dropout(F.dropout(x, 0.25), 0.25),
)
def test_checkpointing_draws_the_same_numbers_backward(device, noisy):
    run = compiled(lambda x: checkpoint(noisy, x, use_reentrant=False), fullgraph=True)
    x = torch.ones(64, device=device, requires_grad=True)
    first, second = run(x), run(x)
    assert not torch.equal(first, second)
    for result in (first, second):
        # The function is linear, so at 1 its gradient is its value.
        assert_close(torch.autograd.grad(result.sum(), x), [result.cpu()])
    assert not torch.equal(run(x), second)


def test_checkpointing_with_dropout_trains_a_transformer_as_eager_does(phi):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2, embd_pdrop=0, use_cache=False
    )
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(config).to(phi("sim")).train()
    twin, tokens = copy.deepcopy(model), torch.arange(8, device=phi("sim"))[None]
    twin.gradient_checkpointing_enable()
    for run in (model, compiled(twin)):
        torch.manual_seed(1)
        run(tokens, labels=tokens).loss.backward()
    assert_close([x.grad for x in twin.parameters()], [x.grad.cpu() for x in model.parameters()])


@each(
    "function",
    conjugated_result=lambda x: torch.fft.ifft(x),
    conjugated_operand=lambda x: torch.fft.fft(torch.fft.fft(x).conj()),
)
@pytest.mark.parametrize("lazy", [False, True])
def test_lazily_conjugated_results_and_gradients(device, function, lazy):
    def gradient(function, x):
        y = function(x.requires_grad_())
        upstream = torch.full(y.shape, 1 + 2j).cumsum(0).to(x.device)
        return torch.autograd.grad(y, x, upstream.conj() if lazy else upstream)

    (x,) = randn((6,))
    assert_close(gradient(compiled(function), x.to(device, copy=True)), gradient(function, x))


def test_a_draw_for_cuda_tensors_advances_that_devices_generator(phi, monkeypatch):
    # A phi generator has the seed and the offset of a CUDA one.
    generator = torch.Generator(phi("sim")).manual_seed(7)
    monkeypatch.setattr(torch.cuda, "default_generators", (None, generator))
    stream, on_cpu = stream_of(torch.device("cuda:1")), torch.get_rng_state()
    assert [stream.take(5), stream.take(4), generator.get_offset()] == [(7, 0), (7, 8), 12]
    assert torch.equal(torch.get_rng_state(), on_cpu)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_dropout_on_cuda_tensors_follows_the_seed_of_their_device():
    script = """
import torch
run = torch.compile(lambda x: torch.nn.functional.dropout(x, 0.5), backend="phisdk")
x, results = torch.ones(256, device="cuda"), []
for seed in (1, 1, 2):
    torch.cuda.manual_seed(seed)
    results.append(run(x))
assert torch.equal(results[0], results[1]) and not torch.equal(results[1], results[2])
assert not torch.equal(run(x), results[2])
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_compiled_function_may_use_a_generator_and_the_random_state(phi):
    def function(x):
        with torch.random.fork_rng(device_type="phi"):
            torch.phi.manual_seed(3)
            x = x + torch.rand(4, device=x.device)
        inner = torch.Generator(x.device).manual_seed(5)
        x = x + torch.rand(4, generator=inner, device=x.device)
        return x * torch.rand(4, generator=outer.manual_seed(4), device=x.device)

    outer, x = torch.Generator(phi("sim")), torch.ones(4, device=phi("sim"))
    run = compiled(function)
    assert_close([run(x), run(x)], [function(x).cpu()] * 2)


def test_an_op_without_a_meta_kernel_can_be_traced(device):
    (x,) = randn((3, 3))
    assert_close(compiled(lambda x: torch.geqrf(x * 2))(x.to(device)), torch.geqrf(x * 2))
