"""When a library is adapted, shown on a stand-in for `kernels`."""

import sys

import pytest

from phisdk.torch import integrations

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
