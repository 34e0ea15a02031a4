from importlib.util import find_spec

import pytest

import phisdk

collect_ignore_glob = [] if find_spec("torch") else ["test_*.py"]


def pytest_itemcollected(item):
    """Through PyTorch, a backend that compiles or interprets each kernel takes seconds a test."""
    place = item.callspec.params.get("any_place") if hasattr(item, "callspec") else None
    if place in ("gpu_interp", "cc", "opencl") and "phi" in item.fixturenames:
        item.add_marker(pytest.mark.slow)


@pytest.fixture
def phi():
    """Gives the torch device of a place, with Dynamo's caches empty."""
    import torch

    import phisdk.torch

    torch.compiler.reset()
    phisdk.torch.device("sim:0")
    return phisdk.torch.device


@pytest.fixture(autouse=True)
def quiet_fallback():
    with phisdk.config(fallback="allow"):
        yield
