"""Copying, pickling and saving."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn

import phisdk.torch
from support.torch_device import assert_like_cpu, each, noise, run_python


def reloaded(value, *, zipped=True, **options):
    torch.save(value, file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def tied(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 5))
    model[2].weight = model[0].weight
    return model.to(device)


@each(
    "duplicate",
    deepcopy=copy.deepcopy,
    saved=reloaded,
    legacy=lambda value: reloaded(value, zipped=False, weights_only=False),
    pickle=lambda value: pickle.loads(pickle.dumps(value)),
)
def test_duplicates_keep_values_strides_and_sharing(second_device, duplicate):
    def program(device):
        x = noise(2, 3).to(device)
        tensors = duplicate([x, x.t()[1:], x.bfloat16(), x[:0] > 0, nn.Parameter(x.sum())])
        tensors[0].add_(1)
        return x, tensors, [(t.stride(), t.requires_grad, type(t)) for t in tensors]

    assert_like_cpu(program, second_device)


@each(
    "duplicate",
    deepcopy=copy.deepcopy,
    saved=reloaded,
    legacy=lambda value: reloaded(value, zipped=False, weights_only=False),
)
@each(
    "grow",
    tensor=lambda x: x.resize_(4, 3)[2:].zero_(),
    out=lambda x: torch.ones(4, 3, out=x, device=x.device),
    storage=lambda x: x.untyped_storage().resize_(100).fill_(0),
    view=lambda x: x[1].resize_(20).zero_(),
)
def test_views_stay_tied_to_a_storage_that_has_grown(any_place, grow, duplicate):
    def program(device):
        x = noise(2, 3).to(device)
        row = x[1]
        grow(x)
        sizes = [tensor.untyped_storage().nbytes() for tensor in (x, row)]
        whole, part = duplicate([x, row])
        whole.copy_(noise(*whole.shape, seed=1))
        return whole, part, sizes, x[1].is_set_to(row), row.data_ptr() - x.data_ptr()

    assert_like_cpu(program, phisdk.torch.device(any_place))


@each(
    "duplicate",
    deepcopy=copy.deepcopy,
    pickle=lambda model: pickle.loads(pickle.dumps(model)),
    saved=lambda model: reloaded(model, weights_only=False),
)
def test_a_duplicated_model_stays_tied(device, duplicate):
    twin = duplicate(tied(device))
    assert twin[0].weight is twin[2].weight
    assert_like_cpu(lambda d: duplicate(tied(d))(torch.arange(4, device=d)), device)


def test_map_location(device, second_device, tmp_path):
    values = noise(3)
    for source, target in [(device, "cpu"), ("cpu", device), (device, second_device)]:
        torch.save(values.to(source), tmp_path / "x.pt")
        for mmap in (False, True):
            loaded = torch.load(tmp_path / "x.pt", target, mmap=mmap)
            assert (loaded.device, loaded.tolist()) == (torch.device(target), values.tolist())


def test_a_checkpoint_loads_without_phisdk(device, tmp_path):
    model = tied(device)
    torch.save([model.state_dict(), model[0].weight, torch.phi.get_rng_state()], tmp_path / "x.pt")
    load = """
        import sys
        sys.modules["phisdk"] = None
        import torch
        state, weight, _ = torch.load(sys.argv[1], map_location="cpu")
        assert state["0.weight"].data_ptr() == state["2.weight"].data_ptr() == weight.data_ptr()
        print(weight.tolist())
    """
    assert run_python(load, tmp_path / "x.pt").strip() == str(tied("cpu")[0].weight.tolist())


def test_safetensors(device, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_model(tied(device), tmp_path / "model")
    safetensors.load_model(model := tied(device).apply(zeroed), tmp_path / "model")
    assert torch.equal(model[2].weight.cpu(), tied("cpu")[2].weight)
    safetensors.save_file({"x": noise(3).to(device)}, tmp_path / "x")
    assert torch.equal(safetensors.load_file(tmp_path / "x")["x"], noise(3))


def zeroed(module):
    for parameter in module.parameters():
        nn.init.zeros_(parameter)


def test_another_process_is_sent_a_copy(device):
    x = noise(2, 3).to(device)[:, 1:]
    received = pickle.loads(ForkingPickler.dumps(x))
    assert (received.device, received.tolist()) == (device, x.tolist())


def test_storages(device):
    def program(device):
        x = torch.arange(4, dtype=torch.uint8, device=device)
        storage = x.untyped_storage()
        storage[0], clone = 9, storage.clone()
        storage.fill_(7)
        fresh = torch.UntypedStorage(4, device=device).copy_(storage)
        return x, storage[1], clone.tolist(), bytes(fresh), storage.cpu().tolist(), len(storage)

    assert_like_cpu(program, device)


def test_a_storage_gives_up_its_memory_and_takes_it_back(device):
    x = torch.ones(1024, device=device)
    view, before = x[1:3], torch.phi.memory_allocated(device)
    x.untyped_storage().resize_(0)
    assert torch.phi.memory_allocated(device) < before - 3000
    for use in (x.neg, x.view(torch.complex32).cpu):
        with pytest.raises(RuntimeError, match="outside its storage"):
            use()
    x.untyped_storage().resize_(4096)
    x.fill_(2)
    assert view.tolist() == [2, 2]
