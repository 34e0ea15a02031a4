import pytest

from support.compiling import COMPILING_PLACES, open_place


def _open(name):
    torch = pytest.importorskip("torch")
    pytest.importorskip("triton")
    import phisdk.torch

    torch.manual_seed(0)
    return phisdk.torch.device(open_place(name))


@pytest.fixture(params=COMPILING_PLACES)
def device(request):
    return _open(request.param)


@pytest.fixture
def cc():
    return _open("cc")
