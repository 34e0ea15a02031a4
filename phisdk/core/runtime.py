"""The policy around one open device: memory, copies, waiting and failure."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import threading
from collections.abc import Callable
from threading import Thread, current_thread
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

from phisdk.core.allocator import CachingAllocator
from phisdk.core.derived import DERIVED
from phisdk.core.device import ArrayDevice, Bytes, Device, HostDevice, MemoryStats
from phisdk.core.errors import DeviceError, DeviceLostError, OutOfMemoryError, PhiError
from phisdk.core.late_errors import LateErrors
from phisdk.core.locks import fork_safe_lock
from phisdk.core.place import CPU, Place
from phisdk.core.storage import PooledStorage, Storage

_T = TypeVar("_T")

SNAPSHOT_LIMIT = 64 << 10
"""A borrowed source up to this size is copied, which is cheaper than waiting for the queue."""
IN_FLIGHT_LIMIT = 64 << 20


class Runtime:
    """Wraps a plugin's `Device`. All memory traffic goes through here."""

    def __init__(self, place: Place, device: Device) -> None:
        self.place, self.device = place, device
        self.arrays = device if isinstance(device, ArrayDevice) else None
        self.allocator = CachingAllocator(device, self.synchronize)
        self.lost = ""
        self.retries = self.failed_retries = 0
        """Allocations that had to empty the caches, and those that failed even then."""
        self.partial_writes = fork_safe_lock()
        """Held while the host rewrites a span that other views may share."""
        self._in_flight: list[Bytes] = []
        self._in_flight_bytes = 0
        self._late: LateErrors | None = None
        self._untold: WeakKeyDictionary[Thread, tuple[type[PhiError], str]] = WeakKeyDictionary()
        self._waiting = fork_safe_lock()
        _OPEN.add(self)

    @property
    def late_errors(self) -> LateErrors:
        with self.partial_writes:
            if self._late is None:
                self._late = self._guarded("set-up", LateErrors, self)
            return self._late

    def allocate(self, nbytes: int) -> Storage:
        if self.lost:
            self.check()
        if self.arrays:
            handle = self.retrying(nbytes, self.device.alloc, max(nbytes, 1))
            return Storage(self, handle, nbytes, self.place is CPU)
        try:
            block = self.allocator.allocate(nbytes)
        except Exception as error:
            self._raise_unless_out_of_memory(nbytes, error)
            block = None
        handle, token = block or self._retry(nbytes, self.allocator.allocate, nbytes, True)
        storage = PooledStorage(self, handle, nbytes)
        storage.token = token
        return storage

    def retrying(self, nbytes: int, allocate: Callable[..., _T], *args: Any) -> _T:
        """`allocate(*args)`, once more after emptying every cache if memory ran out."""
        try:
            return allocate(*args)
        except Exception as error:
            self._raise_unless_out_of_memory(nbytes, error)
        return self._retry(nbytes, allocate, *args)

    def _retry(self, nbytes: int, allocate: Callable[..., _T], *args: Any) -> _T:
        self.retries += 1
        gc.collect()
        self.empty_cache()
        try:
            return allocate(*args)
        except Exception as error:
            self._raise_unless_out_of_memory(nbytes, error)
            self.failed_retries += 1
            sizes = [f"tried to allocate {nbytes:,} bytes"]
            if (stats := self.memory_stats()).peak or not self.arrays:
                sizes.append(f"{stats.allocated:,} are in use")
            if self.device.capacity:
                sizes.append(f"the capacity is {self.device.capacity:,}")
            reason = f" ({error})" if str(error) else ""
            raise OutOfMemoryError(
                f"{self.place} is out of memory: {', '.join(sizes)}{reason}"
            ) from error

    def _raise_unless_out_of_memory(self, nbytes: int, error: Exception) -> None:
        try:
            if not self._is_out_of_memory(error):
                raise self.failure(f"allocating {nbytes:,} bytes", error)
        finally:
            del error  # It may be what is raised, and its traceback then holds this frame.

    def _is_out_of_memory(self, error: Exception) -> bool:
        if self.arrays:
            return self.arrays.is_out_of_memory(error)
        return isinstance(error, MemoryError)

    def empty_cache(self) -> None:
        DERIVED.clear()
        self._guarded("freeing memory", (self.arrays or self.allocator).empty_cache)

    def memory_stats(self) -> MemoryStats:
        return (self.arrays or self.allocator).memory_stats()

    def reset_peak(self) -> None:
        (self.arrays or self.allocator).reset_peak()

    def reset_totals(self) -> None:
        self.retries = self.failed_retries = 0
        self.allocator.reset_totals()

    def write(self, handle: Any, offset: int, host: Bytes, *, owned: bool = False) -> None:
        """Copy to the device. The caller may change `host` afterwards unless it is `owned`."""
        if not self.device.queues_writes:
            return self._guarded("a copy from the host", self.device.write, handle, offset, host)
        if not owned and len(host) <= SNAPSHOT_LIMIT:
            host, owned = host.copy(), True
        self._guarded("a copy from the host", self.device.write, handle, offset, host)
        self._in_flight.append(host)
        self._in_flight_bytes += max(len(host), 4096)
        if not owned or self._in_flight_bytes > IN_FLIGHT_LIMIT:
            self.synchronize()

    def read(self, handle: Any, offset: int, host: Bytes) -> None:
        self._guarded("a copy to the host", self.device.read, handle, offset, host)
        self.synchronize()

    def copy_directly(
        self, handle: Any, offset: int, peer: Runtime, source: Any, start: int, nbytes: int
    ) -> bool:
        """Copy from `peer` without the host, if either plugin offers that."""
        if peer is not self:
            peer.synchronize()
        doing = f"a copy from {peer.place}"
        pull = (handle, offset, peer.device, source, start, nbytes)
        if self._guarded(doing, self.device.copy, *pull):
            # The peer may reuse its memory as soon as we return.
            if peer is not self:
                self.synchronize()
            return True
        if peer is self or type(peer.device).copy_to is Device.copy_to:
            return False
        self.synchronize()
        push = (source, start, self.device, handle, offset, nbytes)
        pushed: bool = peer._guarded(f"a copy to {self.place}", peer.device.copy_to, *push)
        peer.synchronize()
        return pushed

    def synchronize(self) -> None:
        """Wait for the queue, and raise any error that its work met."""
        # Locked, so that no thread slips past an error that another has taken but not yet shared.
        with self._waiting:
            try:
                self._wait()
            except PhiError as error:
                # If the plugin does not say who queued the work, it may have been anyone.
                for thread in getattr(error.__cause__, "threads", ()) or threading.enumerate():
                    self._untold.setdefault(thread, (type(error), str(error)))
                self._untold.pop(current_thread(), None)
                raise
            if self._untold and (untold := self._untold.pop(current_thread(), None)):
                raise untold[0](untold[1])

    def _wait(self) -> None:
        finishing = self._in_flight[:]
        self._guarded("queued work", self.device.synchronize)
        if finishing:
            del self._in_flight[: len(finishing)]
            self._in_flight_bytes = 0
        if self._late and self._late.armed:
            self._guarded("queued work", self._late.raise_pending)

    def check(self) -> None:
        if self.lost:
            raise DeviceLostError(f"{self.place} is lost: {self.lost}")

    def failure(
        self, doing: str, error: Exception, kind: type[DeviceError] = DeviceError
    ) -> Exception:
        """What to raise for a plugin's `error`: the SDK's own errors keep their type."""
        if isinstance(error, DeviceLostError) and not self.lost:
            self.lost = str(error)
        if getattr(error, "located", False):
            return error
        message = f"{doing} failed on {self.place}: "
        if isinstance(error, PhiError):
            located: Exception = type(error)(f"{message}{error}")
        elif self._is_out_of_memory(error):
            located = OutOfMemoryError(f"{message}out of memory. {error}")
        else:
            located = kind(f"{message}{type(error).__name__}: {error}")
        located.__cause__ = error
        located.located = True  # type: ignore[attr-defined]
        return located

    def _guarded(self, doing: str, call: Callable[..., _T], *args: Any) -> _T:
        if self.lost:
            self.check()
        try:
            return call(*args)
        except Exception as error:
            raise self.failure(doing, error)  # noqa: B904 (`failure` sets the cause)


_OPEN: WeakSet[Runtime] = WeakSet()
HOST = Runtime(CPU, HostDevice(0))


def open_runtimes() -> list[Runtime]:
    return [runtime for runtime in list(_OPEN) if not runtime.lost]


@atexit.register
def _finish_queued_work() -> None:
    """A driver still reading host memory while the interpreter frees it would crash."""
    for runtime in list(_OPEN):
        with contextlib.suppress(PhiError):
            runtime.synchronize()


def _disown_after_fork() -> None:
    for runtime in _OPEN:
        if not runtime.device.survives_fork:
            runtime.lost = "it was opened before this process forked; use the 'spawn' start method"


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
