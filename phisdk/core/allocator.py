"""The caching allocator for devices with opaque memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from phisdk.core.device import Device

MIN_BLOCK = 256
IDLE_ALLOWANCE = 64 << 20
"""Idle bytes always worth keeping. Beyond it, the cache may hold half of the peak."""


def block_size(nbytes: int) -> int:
    """Round up to one of eight sizes per power of two, so that changing shapes reuse blocks."""
    step = max(MIN_BLOCK, 1 << max(nbytes.bit_length() - 4, 0))
    return -(-max(nbytes, 1) // step) * step


@dataclass(frozen=True)
class MemoryStats:
    """Bytes in live tensors, their high-water mark, and bytes held from the device."""

    allocated: int
    peak: int
    reserved: int


class CachingAllocator:
    """Keeps released blocks for reuse, which is safe because a device's queue is in order.

    `release` runs in finalisers on any thread, so it takes no lock and never calls the device.
    """

    def __init__(self, device: Device, wait: Callable[[], None]) -> None:
        self._device, self._wait = device, wait
        self._idle: defaultdict[int, list[Any]] = defaultdict(list)
        self._recycle = device.recycle if type(device).recycle is not Device.recycle else None
        self.allocated = self.peak = self.reserved = 0

    def allocate(self, size: int) -> Any:
        """A handle to a block of `size`, which comes from `block_size`."""
        try:
            handle = self._idle[size].pop()
        except IndexError:
            handle = self._reserve(size)
        else:
            if self._recycle:
                try:
                    self._recycle(handle)
                except BaseException:
                    self._idle[size].append(handle)
                    raise
        self.allocated += size
        if self.allocated > self.peak:
            self.peak = self.allocated
        return handle

    def release(self, handle: Any, size: int) -> None:
        self.allocated -= size
        self._idle[size].append(handle)

    def _reserve(self, size: int) -> Any:
        if self.reserved - self.allocated > IDLE_ALLOWANCE + self.peak // 2:
            self.empty_cache()
        handle = self._device.alloc(size)
        self.reserved += size
        return handle

    def empty_cache(self) -> None:
        # Take the blocks before waiting: one released later may still have work queued on it.
        taken = [(size, h) for size, idle in list(self._idle.items()) for h in _drain(idle)]
        try:
            self._wait()
            while taken:
                size, handle = taken.pop()
                self.reserved -= size
                self._device.free(handle)
        finally:
            for size, handle in taken:
                self._idle[size].append(handle)


def _drain(blocks: list[Any]) -> list[Any]:
    """Pop one at a time, since other threads pop from the same list."""
    taken = []
    try:
        while True:
            taken.append(blocks.pop())
    except IndexError:
        return taken
