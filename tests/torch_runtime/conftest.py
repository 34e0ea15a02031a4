from importlib.util import find_spec

import pytest

import phisdk

collect_ignore_glob = [] if find_spec("torch") else ["test_*.py"]


@pytest.fixture
def device():
    """The simulator, on which nothing may fall back unless a test allows it."""
    import phisdk.torch

    phisdk.torch.device("sim:0")
    with phisdk.config(fallback="error"):
        yield phisdk.torch.device("sim:0")


@pytest.fixture
def second_device(device):
    return phisdk.torch.device("sim:1")


@pytest.fixture
def with_fallback(device):
    with phisdk.config(fallback="allow"):
        yield
