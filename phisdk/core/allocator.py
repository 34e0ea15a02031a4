"""The caching allocator for devices with opaque memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from phisdk.core.device import Device, MemoryStats
from phisdk.core.errors import DeviceLostError

MIN_BLOCK = 256
IDLE_ALLOWANCE = 64 << 20
"""Idle bytes always worth keeping. Beyond it, the cache may hold half of the peak."""
_REMEMBERED_REQUESTS = 4096

# The garbage collector does not track arrays, so a token outlives every finalizer of its cycle.
_new_token = np.empty(()).view


def block_size(nbytes: int) -> int:
    """Round up to one of eight sizes per power of two, so that changing shapes reuse blocks."""
    step = max(MIN_BLOCK, 1 << max(nbytes.bit_length() - 4, 0))
    return -(-max(nbytes, 1) // step) * step


class Account(NamedTuple):
    """One quantity: its present value, its high-water mark, and all that has been given back."""

    current: int = 0
    peak: int = 0
    freed: int = 0


class Accounts(NamedTuple):
    """Blocks in use, their bytes before and after rounding, and the same for blocks held."""

    blocks: Account = Account()
    requested_bytes: Account = Account()
    allocated_bytes: Account = Account()
    reserved_blocks: Account = Account()
    reserved_bytes: Account = Account()


class _Stack(list[Any]):
    __slots__ = ()
    popped = property(list.pop)
    """`pop()` without a call, after which Python could raise Ctrl-C and lose the item."""


class _Idle(_Stack):
    """The handles of the cached blocks of one size, and how many have come back to it."""

    __slots__ = ("returns", "size")

    def __init__(self, size: int) -> None:
        self.size, self.returns = size, 0


class _Lease(weakref.ref[Any]):
    """A block in use, and a weak reference to the token that its user holds."""

    __slots__ = ("handle", "idle")
    handle: Any
    idle: _Idle
    """Where the block goes back to."""
    __hash__ = object.__hash__


class CachingAllocator:
    """Keeps released blocks for reuse, which is safe because a device's queue is in order.

    It holds every handle until `Device.free`, so that a handle's own finalizer cannot run early.
    Releasing a block runs no Python code, which would swallow Ctrl-C. A block moves between lists
    with no call on the way, so that neither Ctrl-C nor another thread finds it in none.
    """

    def __init__(self, device: Device, wait: Callable[[], None]) -> None:
        self._device, self._wait = device, wait
        self._recycle = device.recycle if type(device).recycle is not Device.recycle else None
        self._idle: dict[int, _Idle] = {}
        self._idle_by_request: dict[int, _Idle] = {}
        self._leases: dict[_Lease, int] = {}
        """The bytes that each was asked for."""
        self._ended = _Stack()
        self._end = self._ended.append
        self._allocated = self._peak = self._reserved = self._peak_reserved = 0
        self._requested = self._peak_requested = self._peak_blocks = 0
        self._reserved_blocks = self._peak_reserved_blocks = 0
        self.reset_totals()

    def allocate(self, nbytes: int, exact: bool = False) -> tuple[Any, object]:
        """A handle, and a token: the block is in use for as long as the token lives."""
        token = _new_token()
        lease = _Lease(token, self._end)
        if self._ended:
            self._reclaim()
        idle = self._idle_by_request.get(nbytes) or self._idle_for(nbytes)
        try:
            lease.handle, lease.idle = idle.popped, idle
            reused = True
        except IndexError:
            reused = False
        if not reused:
            self._reserve(lease, max(nbytes, 1) if exact else block_size(nbytes), nbytes)
        self._leases[lease] = nbytes
        self._allocated += lease.idle.size
        self._requested += nbytes
        if self._allocated > self._peak:
            self._peak = self._allocated
        if self._requested > self._peak_requested:
            self._peak_requested = self._requested
        if len(self._leases) > self._peak_blocks:
            self._peak_blocks = len(self._leases)
        if reused and self._recycle:
            self._recycle(lease.handle)
        return lease.handle, token

    def _idle_of(self, size: int) -> _Idle:
        return self._idle.setdefault(size, _Idle(size))

    def _idle_for(self, nbytes: int) -> _Idle:
        """Blocks of the rounded size, or else any that had to be made at the exact size."""
        if len(self._idle_by_request) >= _REMEMBERED_REQUESTS:
            self._idle_by_request.clear()
        rounded = self._idle_by_request[nbytes] = self._idle_of(block_size(nbytes))
        return rounded or self._idle.get(nbytes) or rounded

    def _reclaim(self) -> None:
        """Move the blocks whose tokens have died to the cache."""
        ended, leases = self._ended, self._leases
        while ended:
            try:
                lease = ended.popped
            except IndexError:  # Another thread took the last one.
                return
            if lease in leases:  # A failed allocation has a lease too.
                idle, requested = lease.idle, leases[lease]
                del leases[lease]
                self._allocated -= idle.size
                self._requested -= requested
                self._freed_requested += requested
                idle.returns += 1
                idle.append(lease.handle)

    def _reserve(self, lease: _Lease, size: int, nbytes: int) -> None:
        if self._reserved - self._allocated > IDLE_ALLOWANCE + self._peak // 2:
            self.empty_cache()
        try:
            lease.idle = self._idle_of(size)
            lease.handle = self._device.alloc(size)
        except Exception as error:
            # Rounding up may have crossed the device's limit on one buffer.
            if size - max(nbytes, 1) < MIN_BLOCK or isinstance(error, DeviceLostError):
                raise
            lease.idle = self._idle_of(nbytes)
            lease.handle, size = self._device.alloc(nbytes), nbytes
        self._reserved += size
        if self._reserved > self._peak_reserved:
            self._peak_reserved = self._reserved
        self._reserved_blocks += 1
        if self._reserved_blocks > self._peak_reserved_blocks:
            self._peak_reserved_blocks = self._reserved_blocks

    def empty_cache(self) -> None:
        self._reclaim()
        taken = _Stack()
        try:
            # Take the blocks before waiting: one released later may still have work queued on it.
            for size, idle in list(self._idle.items()):
                with suppress(IndexError):
                    while idle:
                        taken.append((size, idle.popped))
            self._wait()
            while taken:
                size, handle = taken.popped
                self._reserved -= size
                self._reserved_blocks -= 1
                self._returned += size
                self._returned_blocks += 1
                self._device.free(handle)
        finally:
            for size, handle in taken:
                self._idle[size].append(handle)

    def memory_stats(self) -> MemoryStats:
        self._reclaim()
        return MemoryStats(self._allocated, self._peak, self._reserved, self._peak_reserved)

    def reset_peak(self) -> None:
        self._reclaim()
        self._peak, self._peak_reserved = self._allocated, self._reserved
        self._peak_requested, self._peak_blocks = self._requested, len(self._leases)
        self._peak_reserved_blocks = self._reserved_blocks

    def accounts(self) -> Accounts:
        self._reclaim()
        stacks = list(self._idle.values())
        return Accounts(
            Account(len(self._leases), self._peak_blocks, sum(idle.returns for idle in stacks)),
            Account(self._requested, self._peak_requested, self._freed_requested),
            Account(self._allocated, self._peak, sum(idle.returns * idle.size for idle in stacks)),
            Account(self._reserved_blocks, self._peak_reserved_blocks, self._returned_blocks),
            Account(self._reserved, self._peak_reserved, self._returned),
        )

    def reset_totals(self) -> None:
        self._reclaim()
        self._freed_requested = self._returned = self._returned_blocks = 0
        for idle in list(self._idle.values()):
            idle.returns = 0
