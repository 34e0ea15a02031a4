import pytest

import phisdk.triton
from support.compiling import require_cc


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
    elif name.endswith("cc"):
        require_cc()
        phisdk.triton.activate()
        threads = torch.get_num_threads()
        torch.set_num_threads(3)
        gpu = phisdk_kernels.H100.on_active_driver()
        with phisdk_kernels.running_on(phisdk_kernels.processor(3) if name == "cc" else gpu):
            yield "cpu"
        torch.set_num_threads(threads)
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
_CC, _H100_ON_CC = (pytest.param(name, marks=pytest.mark.slow) for name in ("cc", "H100 on cc"))


@pytest.fixture(params=["INTERPRETER", "H100", _STAND_IN, _CC, _H100_ON_CC, _CUDA])
def device(request):
    """Interpreted with the interpreter's tiles and with an H100's, compiled, and on any GPU."""
    yield from _device(request.param)


@pytest.fixture(params=["H100", _STAND_IN, _H100_ON_CC, _CUDA])
def gpu_rules(request):
    """For the paths that only a GPU's rules choose."""
    yield from _device(request.param)
