"""Sparse gradients, and the sparse COO tensors that carry them."""

import copy
import io

import pytest
import torch
from torch import nn

import phisdk
from support.torch_device import each, noise

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

LAYERS = each(
    "make_layer",
    embedding=lambda rows: nn.Embedding(rows, 4, sparse=True, padding_idx=2),
    mean_bag=lambda rows: nn.EmbeddingBag(rows, 4, sparse=True, padding_idx=2),
    sum_bag=lambda rows: nn.EmbeddingBag(rows, 4, sparse=True, mode="sum"),
)
OPTIMIZERS = each(
    "make_optimizer",
    sgd=lambda weights: torch.optim.SGD(weights, 0.1),
    momentum=lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9, nesterov=True),
    sparse_adam=lambda weights: torch.optim.SparseAdam(weights, 0.1, maximize=True),
    adagrad=lambda weights: torch.optim.Adagrad(weights, 0.1),
)


def step(layer, optimizer, number):
    """Two batches with repeated rows, and a bag of padding alone."""
    optimizer.zero_grad(set_to_none=number == 1)
    for ids in ([[0, 2, number], [5, 5, 1]], [[2, 2, 2], [7, 5, 0]]):
        layer(torch.tensor(ids, device=layer.weight.device)).sin().sum().backward()
    optimizer.step()


def assert_trains_like_cpu(layer, make_optimizer, device):
    layers = [layer, copy.deepcopy(layer).to(device)]
    for one in layers:
        optimizer = make_optimizer(one.parameters())
        for number in range(3):
            step(one, optimizer, number)
    assert layers[1].weight.grad.is_sparse and layers[1].weight.grad.device == device
    torch.testing.assert_close(layers[1].weight.cpu(), layer.weight)


@LAYERS
@OPTIMIZERS
def test_training_matches_the_cpu(second_device, make_layer, make_optimizer):
    torch.manual_seed(0)
    assert_trains_like_cpu(make_layer(9), make_optimizer, second_device)


class Bytes(phisdk.Observer):
    moved = 0

    def exit(self, event):
        self.moved += event.nbytes


@LAYERS
@OPTIMIZERS
def test_a_step_neither_copies_nor_moves_the_table(device, make_layer, make_optimizer):
    layer = make_layer(50_000).to(device)
    optimizer = make_optimizer(layer.parameters())
    step(layer, optimizer, 0)
    torch.phi.reset_peak_memory_stats(device)
    before = torch.phi.memory_allocated(device)
    with phisdk.observe(Bytes()) as transfers:
        step(layer, optimizer, 1)
    assert torch.phi.max_memory_allocated(device) - before < layer.weight.nbytes / 10
    assert transfers.moved < layer.weight.nbytes / 10


def repeated(device, sparse_dims=2):
    indices = torch.tensor([[2, 0, 2, 1], [1, 3, 1, 0]])[:sparse_dims]
    values = noise(4, *[4] * (2 - sparse_dims))
    return torch.sparse_coo_tensor(indices.to(device), values.to(device), (3, 4))


def reloaded(x):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("sparse_dims", [1, 2])
@each(
    "call",
    coalesce=lambda x: x.coalesce(),
    dense=lambda x: x.to_dense(),
    arithmetic=lambda x: (2 * x - x / 4 + -x).pow(2),
    into_dense=lambda x: noise(3, 4).to(x.device).add(x, alpha=0.5),
    mask=lambda x: noise(3, 4).to(x.device).sparse_mask(x.coalesce()),
    copies=lambda x: reloaded(copy.deepcopy(x).double().cpu().to(x.device)),
    zero=lambda x: x.zero_(),
    from_dense=lambda x: x.to_dense().to_sparse(),
    product=lambda x: x * x,
    in_place_product=lambda x: x.mul_(noise(3, 4).to(x.device)),
    total=lambda x: torch.sparse.sum(x, 0),
    stacked=lambda x: torch.stack([x, x.permute(0, 1)], 2),
    norm=lambda x: x.norm(),
    rooted=lambda x: x.abs().sqrt(),
)
def test_ops_match_the_cpu(second_device, with_fallback, call, sparse_dims):
    made, expected = (call(repeated(each, sparse_dims)) for each in (second_device, "cpu"))
    assert (made.device, made.layout) == (second_device, expected.layout)
    torch.testing.assert_close(made.cpu().to_dense(), expected.to_dense())


def test_an_op_without_a_lowering_is_a_counted_fallback(device, with_fallback):
    with phisdk.trace() as trace:
        made = torch.sparse.mm(repeated(device), noise(4, 2).to(device))
    torch.testing.assert_close(made.cpu(), repeated("cpu").to_dense() @ noise(4, 2))
    assert trace.fallbacks


def test_mixed_devices_are_refused(device, second_device):
    with pytest.raises(RuntimeError, match="same device"):
        torch.zeros(3, 4, device=second_device).add_(repeated(device))
