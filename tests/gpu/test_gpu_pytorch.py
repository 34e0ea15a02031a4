"""A small language model trains on the plugin as it does on PyTorch's CPU."""

import copy
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")

import phisdk
import phisdk.torch
from support.gpu_places import PLACES

F, nn = torch.nn.functional, torch.nn
on_the_host = pytest.mark.parametrize("place", PLACES[:-1], indirect=True)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(50, 32), nn.LayerNorm(32)
        self.qkv, self.up = nn.Linear(32, 96, bias=False), nn.Linear(32, 64)
        self.head = nn.Linear(32, 50)

    def forward(self, tokens):
        x = self.embed(tokens)
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        gate, up = self.up(x).chunk(2, -1)
        return F.cross_entropy(self.head(F.silu(gate) * up).flatten(0, 1), tokens.flatten())


def train(model, tokens, steps, compiled=False):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4, fused=True)
    forward, losses = torch.compile(model, backend="phisdk") if compiled else model, []
    for batch in tokens[:steps]:
        optimizer.zero_grad()
        losses.append(forward(batch))
        losses[-1].backward()
        optimizer.step()
    return [x.detach().cpu() for x in (*losses, *model.parameters())]


def check(device, steps, compiled=False):
    torch.manual_seed(0)
    model, tokens = Model(), torch.randint(50, (steps, 2, 9))
    with phisdk.config(fallback="error"):
        found = train(copy.deepcopy(model).to(device), tokens.to(device), steps, compiled)
    torch.testing.assert_close(found, train(model, tokens, steps), rtol=1e-3, atol=1e-4)


@on_the_host
def test_training_uses_the_written_kernels(place):
    with phisdk.trace() as trace:
        check(phisdk.torch.device(place), steps=2)
    assert {"attention_backward", "norm_backward", "adamw_"} <= set(trace.launches)


@pytest.mark.slow
@on_the_host
def test_compiled_training_uses_flash_attention(place):
    torch.compiler.reset()
    with phisdk.trace() as trace:
        check(phisdk.torch.device(place), steps=2, compiled=True)
    assert {"attention_backward", "scaled_dot_product_attention"} <= set(trace.launches)


@pytest.mark.gpu
def test_compiled_training_on_cuda_tensors(gpu):
    """Long enough for the forward and backward graphs to be captured and replayed."""
    check("cuda", steps=8, compiled=True)


@pytest.mark.gpu
def test_training_on_the_phi_device(gpu):
    """In a process of its own, since opening phi takes the accelerator's role away from cuda."""
    code = f"from {__name__} import *; check(phisdk.torch.device('gpu'), steps=2)"
    path = f"import sys; sys.path[:] = {sys.path!r}"
    subprocess.run([sys.executable, "-c", f"{path}; {code}"], check=True)
