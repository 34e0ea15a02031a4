"""Device memory as torch tensors. A handle is a `torch.UntypedStorage`.

Listing devices imports this module, so torch and Triton are imported only once one is opened.
"""

from __future__ import annotations

import os
import weakref
from abc import abstractmethod
from collections.abc import Callable
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from phisdk.plugin import (
    ArrayDevice,
    Bytes,
    DataType,
    Device,
    MemoryStats,
    Place,
    TensorMeta,
    errors,
    fork_safe_lock,
)

if TYPE_CHECKING:
    from phisdk_kernels import Machine

DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")
"""What the kernel drivers of NVIDIA, WSL and AMD create."""


def _require_libraries() -> None:
    if missing := [name for name in ("torch", "triton") if not find_spec(name)]:
        raise errors.UnavailableError(
            f"it needs {' and '.join(missing)}: pip install 'phisdk[gpu]'"
        )


def _describe(place: Place, dtype: Any, shape: Any, strides: Any) -> tuple[int, TensorMeta]:
    meta = TensorMeta(place, DataType(dtype), tuple(shape), strides)
    return meta.span * meta.dtype.itemsize, meta


class TritonDevice(ArrayDevice):
    """Its queue is torch's current stream, and its memory comes from torch's allocator."""

    backend: str
    has_graphs = False

    @abstractmethod
    def find_machine(self) -> Machine:
        """What its kernels are planned for."""

    def __init__(self, index: int) -> None:
        import torch

        super().__init__(index)
        self.torch = torch
        self.machine = self.find_machine()
        self.torch_device = self.machine.device
        self._blank = {
            dtype: torch.empty(0, dtype=getattr(torch, dtype.name), device=self.torch_device)
            for dtype in DataType
        }
        # A compiled model adopts each of its weights on every call.
        self._describe = lru_cache(4096)(partial(_describe, Place(self.backend, index)))

    def alloc(self, nbytes: int) -> Any:
        return self._blank[DataType.uint8].new_empty(nbytes).untyped_storage()

    def free(self, handle: Any) -> None:
        """torch frees a storage with its last reference."""

    def _bytes(self, handle: Any, offset: int, nbytes: int) -> Any:
        return self._blank[DataType.uint8].new_empty(0).set_(handle, offset, (nbytes,), (1,))

    def write(self, handle: Any, offset: int, host: Bytes) -> None:
        source = self.torch.from_numpy(host if host.flags.writeable else host.copy())
        self._bytes(handle, offset, len(host)).copy_(source)

    def read(self, handle: Any, offset: int, host: Bytes) -> None:
        self.torch.from_numpy(host).copy_(self._bytes(handle, offset, len(host)))

    def copy(
        self, handle: Any, offset: int, peer: Device, source: Any, source_offset: int, nbytes: int
    ) -> bool:
        if not isinstance(peer, TritonDevice):
            return False
        self._bytes(handle, offset, nbytes).copy_(peer._bytes(source, source_offset, nbytes))
        return True

    def view(self, handle: Any, meta: TensorMeta, offset: int) -> Any:
        return self._blank[meta.dtype].new_empty(0).set_(handle, offset, meta.shape, meta.strides)

    def allocator(self, meta: TensorMeta) -> Callable[[], Any]:
        return partial(self._blank[meta.dtype].new_empty_strided, meta.shape, meta.strides)

    def handle_of(self, array: Any) -> Any:
        return array.untyped_storage()

    def adopt(self, array: Any) -> tuple[Any, int, TensorMeta] | None:
        tensor = array if isinstance(array, self.torch.Tensor) else self.torch.from_dlpack(array)
        plain = tensor.layout is self.torch.strided and not (tensor.is_conj() or tensor.is_neg())
        if tensor.device != self.torch_device or not plain:
            return None
        nbytes, meta = self._describe(tensor.dtype, tensor.shape, tensor.stride())
        handle = tensor.untyped_storage()
        if start := tensor.storage_offset():
            handle = handle[start * meta.dtype.itemsize :]
        return handle, nbytes, meta

    def is_out_of_memory(self, error: Exception) -> bool:
        # torch's host allocator raises a plain RuntimeError.
        known = isinstance(error, (MemoryError, self.torch.OutOfMemoryError))
        return known or "can't allocate memory" in str(error)


class InterpretedDevice(TritonDevice):
    """Host memory, and kernels that finish before their launch returns."""

    backend = "gpu_interp"
    survives_fork = True

    @classmethod
    def count(cls) -> int:
        _require_libraries()
        return 1

    @classmethod
    def describe(cls, index: int) -> str:
        return "the gpu kernels under Triton's interpreter"

    def find_machine(self) -> Machine:
        from phisdk_kernels import INTERPRETER

        return INTERPRETER

    def __init__(self, index: int) -> None:
        super().__init__(index)
        # torch keeps no accounts of host memory.
        self._sizes: list[tuple[weakref.ref[Any], int]] = []
        self._peak = 0
        self._counting = fork_safe_lock()

    def alloc(self, nbytes: int) -> Any:
        handle = super().alloc(nbytes)
        self._count(handle)
        return handle

    def allocator(self, meta: TensorMeta) -> Callable[[], Any]:
        allocate = super().allocator(meta)

        def allocate_and_count() -> Any:
            array = allocate()
            self._count(array.untyped_storage())
            return array

        return allocate_and_count

    def _count(self, handle: Any) -> None:
        with self._counting:
            self._sizes.append((weakref.ref(handle), handle.nbytes()))
            self._peak = max(self._peak, self._allocated())

    def _allocated(self) -> int:
        with self._counting:
            self._sizes = [(handle, size) for handle, size in self._sizes if handle() is not None]
            return sum(size for _, size in self._sizes)

    def memory_stats(self) -> MemoryStats:
        allocated = self._allocated()
        return MemoryStats(allocated, self._peak, allocated, self._peak)

    def reset_peak(self) -> None:
        self._peak = self._allocated()


class GpuDevice(TritonDevice):
    """`gpu:n` is torch's `cuda:n`."""

    backend = "gpu"
    has_graphs = True

    @classmethod
    def count(cls) -> int:
        if not any(map(os.path.exists, DRIVER_FILES)):
            raise errors.UnavailableError(
                "no NVIDIA or AMD driver is loaded; gpu_interp runs the same kernels without one"
            )
        _require_libraries()
        import torch

        if not (torch.version.cuda or torch.version.hip):
            raise errors.UnavailableError(f"torch {torch.__version__} has neither CUDA nor ROCm")
        if not (count := torch.cuda.device_count()):
            raise errors.UnavailableError(f"torch {torch.__version__} sees no CUDA or ROCm device")
        return count

    @classmethod
    def describe(cls, index: int) -> str:
        import torch

        return torch.cuda.get_device_name(index)

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.capacity = self.torch.cuda.get_device_properties(index).total_memory

    def find_machine(self) -> Machine:
        from phisdk_kernels import machine_for

        return machine_for(f"cuda:{self.index}")

    def synchronize(self) -> None:
        self.torch.cuda.synchronize(self.index)

    def empty_cache(self) -> None:
        self.torch.cuda.empty_cache()

    def memory_stats(self) -> MemoryStats:
        stats = self.torch.cuda.memory_stats_as_nested_dict(self.index)
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        return MemoryStats(
            allocated["current"], allocated["peak"], reserved["current"], reserved["peak"]
        )

    def reset_peak(self) -> None:
        self.torch.cuda.reset_peak_memory_stats(self.index)

    def available_memory(self) -> int:
        return self.torch.cuda.mem_get_info(self.index)[0]
