"""What a plugin implements: the mechanism of one device. Policy belongs to `Runtime`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from phisdk.core.meta import TensorMeta

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class MemoryStats:
    """Bytes in live tensors and bytes held from the device, each with its high-water mark."""

    allocated: int = 0
    peak: int = 0
    reserved: int = 0
    peak_reserved: int = 0


class Device(ABC):
    """One device with one in-order queue. Only the four abstract methods are required.

    A handle is any object that you like. Offsets and sizes are bytes, and never zero-length.
    """

    queues_writes: ClassVar[bool] = False
    """Set this if `write` may return before it has read its source."""
    survives_fork: ClassVar[bool] = False
    """Set this if a forked child can go on using the device."""
    capacity: int | None = None
    """Bytes of memory, if known."""

    def __init__(self, index: int) -> None:
        self.index = index

    @classmethod
    def count(cls) -> int:
        """How many devices there are. Raise to say why there are none."""
        return 1

    @classmethod
    def describe(cls, index: int) -> str:
        """A line for `phisdk devices`."""
        return cls.__name__

    @abstractmethod
    def alloc(self, nbytes: int) -> Any:
        """A handle to `nbytes` of memory. Raise `MemoryError` when there is no room."""

    @abstractmethod
    def free(self, handle: Any) -> None:
        """Release memory. No queued work uses it any more."""

    @abstractmethod
    def write(self, handle: Any, offset: int, host: Bytes) -> None:
        """Copy the flat uint8 array `host` to the device."""

    @abstractmethod
    def read(self, handle: Any, offset: int, host: Bytes) -> None:
        """Fill the flat uint8 array `host`, by the time that `synchronize` returns."""

    def synchronize(self) -> None:  # noqa: B027 (a device without a queue has nothing to do)
        """Wait for all queued work, and raise what went wrong in it."""

    def copy(
        self, handle: Any, offset: int, peer: Device, source: Any, source_offset: int, nbytes: int
    ) -> bool:
        """Copy from `peer`, which may be this device. Return False to go through the host."""
        return False

    def copy_to(
        self, handle: Any, offset: int, peer: Device, target: Any, target_offset: int, nbytes: int
    ) -> bool:
        """Copy to a device whose own `copy` declined. Return False to go through the host."""
        return False

    def borrow(self, host: Bytes) -> Any:
        """A handle to the host's own memory, on a device whose kernels can work on it in place.

        The handle must keep `host` alive, and kernels must have finished when they return.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot use the host's memory")

    def lend(self, handle: Any) -> Bytes:
        """The memory behind any handle, on a device that has `borrow`."""
        raise NotImplementedError(f"{type(self).__name__} cannot lend its memory to the host")

    @classmethod
    def shares_host_memory(cls) -> bool:
        return cls.borrow is not Device.borrow

    def recycle(self, handle: Any) -> None:  # noqa: B027
        """Called when cached memory is handed out again; a place to poison it."""

    def available_memory(self) -> int | None:
        """Bytes that could still be allocated, on a device that other programs may share."""
        return None

    def stores(self, dtype: Any) -> bool:
        """Whether this device holds a dtype of its backend's table, where devices differ."""
        return True


class ArrayDevice(Device):
    """A device behind an array library, which caches memory itself.

    Its kernels receive the library's arrays instead of `Tensor`s.
    """

    @abstractmethod
    def view(self, handle: Any, meta: TensorMeta, offset: int) -> Any:
        """An array over `handle`, starting `offset` elements in."""

    @abstractmethod
    def allocator(self, meta: TensorMeta) -> Callable[[], Any]:
        """A function that makes an uninitialised array with the dense strides of `meta`."""

    @abstractmethod
    def handle_of(self, array: Any) -> Any:
        """The handle behind an array that `allocator` made."""

    def adopt(self, array: Any) -> tuple[Any, int, TensorMeta] | None:
        """Handle, its size in bytes and meta for a foreign DLPack array, or None if not ours."""
        return None

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)

    def empty_cache(self) -> None:
        """Return the library's cached memory to the system."""

    def memory_stats(self) -> MemoryStats:
        """The library's own accounts, if it keeps any."""
        return MemoryStats()

    def reset_peak(self) -> None:
        """Start both high-water marks again from the present."""


class HostDevice(ArrayDevice):
    """Host memory, as NumPy arrays."""

    survives_fork = True

    def alloc(self, nbytes: int) -> Bytes:
        return np.empty(nbytes, np.uint8)

    def free(self, handle: Bytes) -> None:
        """NumPy frees an array with its last reference."""

    def write(self, handle: Bytes, offset: int, host: Bytes) -> None:
        handle[offset : offset + len(host)] = host

    def read(self, handle: Bytes, offset: int, host: Bytes) -> None:
        host[:] = handle[offset : offset + len(host)]

    def view(self, handle: Bytes, meta: TensorMeta, offset: int) -> NDArray[Any]:
        return host_view(handle, meta, offset)

    def allocator(self, meta: TensorMeta) -> Callable[[], NDArray[Any]]:
        if meta.is_contiguous:
            return partial(np.empty, meta.shape, meta.dtype.numpy)
        strided: Callable[..., NDArray[Any]] = np.ndarray
        return partial(strided, meta.shape, meta.dtype.numpy, None, 0, meta.byte_strides)

    def handle_of(self, array: NDArray[Any]) -> Bytes:
        return array.ravel("K").view(np.uint8)


def host_view(memory: Bytes, meta: TensorMeta, offset: int = 0) -> NDArray[Any]:
    """`memory` as a NumPy array with the dtype, shape and strides of `meta`, bounds checked."""
    dtype = meta.dtype
    if not meta.numel:
        return np.empty(meta.shape, dtype.numpy)
    strides = None if meta.is_contiguous else meta.byte_strides
    return np.ndarray(meta.shape, dtype.numpy, memory, offset * dtype.itemsize, strides)
