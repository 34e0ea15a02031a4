import contextlib

import pytest

import phisdk
from phisdk_gpu import GpuDevice, InterpretedDevice, make_backend
from support.gpu_places import PLACES


@contextlib.contextmanager
def _registered(name, machine, **members):
    """The plugin on host memory, with its kernels planned for `machine`."""
    members |= {"backend": name, "find_machine": lambda self: machine}
    phisdk.register_backend(make_backend(name, type("Pinned", (InterpretedDevice,), members)))
    try:
        yield name
    finally:
        phisdk.unregister_backend(name)


@pytest.fixture(scope="session")
def planned_for():
    return _registered


@pytest.fixture(scope="session")
def kernels():
    pytest.importorskip("torch")
    pytest.importorskip("triton")
    return pytest.importorskip("phisdk_kernels")


@pytest.fixture(scope="session")
def as_h100(kernels):
    """An H100's tiles, splits and vendor routes, with values from the interpreter."""
    with _registered("as_h100", kernels.H100.interpreting()) as name:
        yield name


@pytest.fixture
def gpu():
    try:
        GpuDevice.count()
    except phisdk.errors.UnavailableError as error:
        pytest.skip(str(error))
    return "gpu"


@pytest.fixture
def compiled_too(kernels):
    """As `as_h100`, but each kernel must also compile: the interpreter accepts many that do not."""
    with kernels.stand_in(execute=True) as machine, _registered("compiled_too", machine) as name:
        yield name


@pytest.fixture(params=PLACES)
def place(request, kernels):
    name = request.param
    with phisdk.config(fallback="error"):
        yield name if name in ("cpu", "gpu_interp") else request.getfixturevalue(name)
