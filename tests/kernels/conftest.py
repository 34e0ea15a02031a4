import pytest


@pytest.fixture(autouse=True)
def _seeded_and_untuned(tmp_path, monkeypatch):
    pytest.importorskip("torch").manual_seed(0)
    monkeypatch.setenv("PHISDK_CACHE_DIR", str(tmp_path / "cache"))


def _device(name):
    import torch

    import phisdk_kernels

    if name == "stand_in":
        with phisdk_kernels.stand_in(execute=True):
            yield "cpu"
    elif name != "cuda":
        with phisdk_kernels.running_on(getattr(phisdk_kernels, name).interpreting()):
            yield "cpu"
    elif torch.cuda.is_available():
        yield "cuda"
    else:
        pytest.skip("no GPU")


_CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
# Compiles every case too: sizes of 1 become constants, which the interpreter never minds.
_STAND_IN = pytest.param("stand_in", marks=pytest.mark.slow)


@pytest.fixture(params=["INTERPRETER", "H100", _STAND_IN, _CUDA])
def device(request):
    """Interpreted with the interpreter's tiles and with an H100's, and on a GPU if there is one."""
    yield from _device(request.param)


@pytest.fixture(params=["H100", _STAND_IN, _CUDA])
def gpu_rules(request):
    """For the paths that only a GPU's rules choose."""
    yield from _device(request.param)
