"""When a library is adapted, shown on a stand-in for `kernels`."""

import sys

import pytest
import torch

from phisdk.torch import integrations
from support.torch_device import noise

KERNELS = """
def _validate_device_type(device_type):
    if device_type != "cuda":
        raise ValueError(device_type)

def kernelize(device_type):
    _validate_device_type(device_type)
    return "accepted"
"""


@pytest.fixture
def library(device, tmp_path, monkeypatch):
    """Imports its source, after the device has been opened, as a module with an adapter."""

    def load(source, adapter):
        (tmp_path / "stand_in.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setitem(integrations.ADAPTERS, "stand_in", adapter)
        return __import__("stand_in")

    yield load
    sys.modules.pop("stand_in", None)


def test_a_library_is_adapted_as_it_is_imported(library):
    kernels = library(KERNELS, integrations.ADAPTERS["kernels"])
    assert kernels.kernelize("phi") == kernels.kernelize("cuda") == "accepted"
    with pytest.raises(ValueError, match="mps"):
        kernels.kernelize("mps")


def test_a_version_that_cannot_be_adapted_still_imports_and_says_so(library):
    with pytest.warns(UserWarning, match=r"cannot adapt this version of stand_in.*PartialState"):
        assert library("version = 99", integrations.ADAPTERS["accelerate.state"]).version == 99


def test_a_library_whose_import_opens_the_device_is_adapted_when_it_ends(library, monkeypatch):
    opening = "from phisdk.torch import integrations\nintegrations.install()\n"
    adapters = {"stand_in": integrations.ADAPTERS["kernels"]}
    monkeypatch.setattr(integrations, "ADAPTERS", adapters)
    hooks = [hook for hook in sys.meta_path if type(hook).__module__ != integrations.__name__]
    monkeypatch.setattr(sys, "meta_path", hooks)
    assert library(opening + KERNELS, adapters["stand_in"]).kernelize("phi") == "accepted"


def test_safetensors_loads_onto_a_device(second_device, tmp_path):
    safetensors = pytest.importorskip("safetensors")
    from safetensors.torch import load_file, save_file

    path, saved = tmp_path / "weights.safetensors", noise(4, 3)
    save_file({"weight": saved}, path, {"note": "kept"})
    with safetensors.safe_open(path, "pt", device=second_device.index) as file:
        assert file.metadata() == {"note": "kept"}
        loaded = [file.get_tensor("weight"), file.get_slice("weight")[:]]
    loaded.append(load_file(path, str(second_device))["weight"])
    assert all(x.device == second_device and torch.equal(x.cpu(), saved) for x in loaded)
    assert load_file(path)["weight"].is_cpu
