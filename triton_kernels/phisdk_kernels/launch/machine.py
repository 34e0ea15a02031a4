"""Where a plan runs: a GPU, a GPU that is only described, or the interpreter."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._triton.compiler import Target, describe_current_device
from .._triton.driver import StandInDriver

_CPU = torch.device("cpu")


@dataclasses.dataclass(frozen=True)
class Machine:
    name: str
    backend: str  # whose rules choose the launch settings: cuda, hip, cpu, interpreter or other
    arch: int | str
    warp_size: int
    processors: int
    shared_bytes: int  # for one program
    index: int = 0
    device: torch.device = _CPU  # where its buffers live
    interpreted: bool = False
    driver: StandInDriver | None = None
    public: bool = False  # it launches through the public interface of Triton's active driver
    select: Callable[[], None] | None = None  # makes it that driver's current device
    allocate: Callable[[int], Any] | None = None  # bytes of scratch with data_ptr(), if not torch's

    @property
    def target(self) -> Target:
        return self.backend, self.arch, self.warp_size

    @property
    def is_hopper(self) -> bool:
        return self.target[:2] == ("cuda", 90)

    @property
    def is_processor(self) -> bool:
        return self.backend == "cpu"

    @property
    def has_tf32(self) -> bool:
        return self.backend in ("cuda", "hip", "interpreter")

    @property
    def is_known_gpu(self) -> bool:
        """Whether it has tensor cores, vendor libraries and perhaps measured settings."""
        return self.backend in ("cuda", "hip")

    @property
    def wants_large_tiles(self) -> bool:
        """The interpreter's time follows the number of programs and loop steps, not their size."""
        return self.backend == "interpreter"

    def interpreting(self) -> "Machine":
        """This machine's launch settings, run by the interpreter on CPU tensors."""
        return dataclasses.replace(self, index=0, device=_CPU, interpreted=True, driver=None)

    def on_active_driver(self) -> "Machine":
        """This machine's launch settings, compiled by Triton's active backend for CPU tensors."""
        return dataclasses.replace(self, index=0, device=_CPU, driver=None, public=True)


def processor(threads: int) -> Machine:
    """A CPU, for a Triton backend that compiles for one."""
    return Machine("processor", "cpu", 0, 32, threads, 1 << 20, public=True)


INTERPRETER = Machine("interpreter", "interpreter", 0, 32, 1, 2**40, interpreted=True)
A100 = Machine("NVIDIA A100", "cuda", 80, 32, 108, 166_912)
H100 = Machine("NVIDIA H100", "cuda", 90, 32, 132, 232_448)
MI300X = Machine("AMD Instinct MI300X", "hip", "gfx942", 64, 304, 65_536)

_for_host_tensors = [INTERPRETER]


@functools.lru_cache(maxsize=64)
def _gpu(index: int) -> Machine:
    with torch.cuda.device(index):
        target, shared = describe_current_device()
    found = torch.cuda.get_device_properties(index)
    device = torch.device("cuda", index)
    return Machine(found.name, *target, found.multi_processor_count, shared, index, device)


def machine_for(device: torch.device | str) -> Machine:
    """The GPU of a CUDA or ROCm device; the interpreter for the CPU."""
    device = torch.device(device)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise RuntimeError(f"PyTorch {torch.__version__} finds no CUDA or ROCm device")
        return _gpu(torch.cuda.current_device() if device.index is None else device.index)
    if device.type == "cpu":
        return _for_host_tensors[-1]
    raise ValueError(f"Triton kernels run on cuda tensors, or interpreted on cpu; not on {device}")


@contextlib.contextmanager
def running_on(machine: Machine) -> Iterator[Machine]:
    """Send CPU tensors to `machine`, such as `H100.interpreting()`, in every thread."""
    _for_host_tensors.append(machine)
    try:
        yield machine
    finally:
        _for_host_tensors.pop()


@contextlib.contextmanager
def stand_in(gpu: Machine = H100, *, execute: bool = False) -> Iterator[Machine]:
    """Compile, load and launch as on `gpu`, with CPU tensors and a driver that only records.

    The launches are in `machine.driver.launches`. With `execute` each is also interpreted.
    """
    driver = StandInDriver(gpu.target, gpu.shared_bytes, execute=execute)
    machine = dataclasses.replace(gpu, device=_CPU, interpreted=False, driver=driver)
    with driver.activated(), running_on(machine):
        yield machine
