from importlib.util import find_spec

import pytest

import phisdk

collect_ignore_glob = [] if find_spec("torch") else ["test_*.py"]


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
