import pytest


@pytest.fixture(autouse=True, scope="session")
def _sim_is_the_first_device():
    """Other tests in this process take `phi:0` to be `sim`."""
    pytest.importorskip("phisdk.torch").device("sim")


@pytest.fixture(params=["eager", "compiled"])
def prepared(request):
    """Gives a function or a module as it is, or compiled."""
    import torch

    if request.param == "eager":
        yield lambda function: function
    else:
        from phisdk.torch.compile import backend

        yield lambda function: torch.compile(function, backend=backend, dynamic=False)
        torch.compiler.reset()


@pytest.fixture
def device(any_place):
    import phisdk.torch

    return phisdk.torch.device(any_place)
