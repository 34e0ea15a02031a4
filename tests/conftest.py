import gc
import signal
from dataclasses import replace

import pytest
from hypothesis import settings

import phisdk
from phisdk.dispatch.op import OPS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def primitives():
    """The simulator with kernels for the primitives alone, so that every other op decomposes."""
    from phisdk_sim import SimDevice, sim

    backend = phisdk.Backend("primitives", SimDevice, api=1)
    for op in OPS.values():
        if op.primitive:
            for kernel in sim.kernels(op) + sim.kernels(None) * bool(op.formula):
                supports = kernel.supports or (lambda ctx: True)
                backend.add(replace(kernel, backend=backend.name, op=op, supports=supports))
    yield phisdk.register_backend(backend).name
    phisdk.unregister_backend(backend.name)


@pytest.fixture
def register():
    """Registers backends for one test."""
    names = []

    def add(backend):
        names.append(backend.name)
        return phisdk.register_backend(backend)

    yield add
    for name in names:
        phisdk.unregister_backend(name)


@pytest.fixture(params=["cpu", "sim", "sim_xpu", "gpu_interp", "cc", "opencl"])
def any_place(request):
    """Each plugin's first device in turn, with fallback allowed."""
    try:
        phisdk.get_device(request.param)
    except phisdk.errors.UnavailableError as error:
        if request.param not in ("gpu_interp", "cc", "opencl"):
            raise
        pytest.skip(str(error))
    with phisdk.config(fallback="allow"):
        yield request.param


@pytest.fixture
def without_collector():
    """The collector runs other libraries' callbacks, which would swallow an interrupt."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_works():
    """A job in the background starts with SIGINT ignored, and so would its children."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
