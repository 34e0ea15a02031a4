"""The simulated hardware. It is strict, so that a missed transfer or wait gives a wrong answer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phisdk.plugin import Bytes, Device, Tensor, errors, fork_safe_lock, host_view
from phisdk_sim.faults import Fault
from phisdk_sim.queue import Queue

POISON = 0xFF
"""NaN in every float type."""
GUARD = b"\xa5" * 64


class Handle:
    """Names a block of one device's memory, and gives no way to reach it."""

    __slots__ = ()


class SimDevice(Device):
    queues_writes = True
    survives_fork = True
    capacity: int = 16 << 30

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.queue = Queue()
        self.used = 0
        self._blocks: dict[Handle, Bytes] = {}
        self._faults: list[Fault] = []
        self._lock = fork_safe_lock()

    @classmethod
    def count(cls) -> int:
        return 2

    @classmethod
    def describe(cls, index: int) -> str:
        return f"simulated accelerator, {cls.capacity >> 30} GiB"

    def alloc(self, nbytes: int) -> Handle:
        self._strike("alloc")
        with self._lock:
            if self.used + nbytes > self.capacity:
                raise MemoryError(f"{self.capacity - self.used:,} bytes are free")
            block = np.full(nbytes + 2 * len(GUARD), POISON, np.uint8)
            block[: len(GUARD)] = block[-len(GUARD) :] = np.frombuffer(GUARD, np.uint8)
            handle = Handle()
            self._blocks[handle] = block[len(GUARD) : -len(GUARD)]
            self.used += nbytes
        return handle

    def free(self, handle: Handle) -> None:
        with self._lock:
            memory = self._blocks.pop(handle)
            self.used -= len(memory)
        block: Any = memory.base
        if not block[: len(GUARD)].tobytes() == block[-len(GUARD) :].tobytes() == GUARD:
            raise errors.DeviceError("a kernel wrote outside its memory")

    def recycle(self, handle: Handle) -> None:
        self._strike("alloc")
        self.queue.submit("poisoning", self._blocks[handle].fill, POISON)

    def write(self, handle: Handle, offset: int, host: Bytes) -> None:
        self._copy(self._blocks[handle][offset : offset + len(host)], host)

    def read(self, handle: Handle, offset: int, host: Bytes) -> None:
        self._copy(host, self._blocks[handle][offset : offset + len(host)])

    def copy(
        self,
        handle: Handle,
        offset: int,
        peer: Device,
        source: Any,
        source_offset: int,
        nbytes: int,
    ) -> bool:
        if type(peer) is not type(self):
            return False
        assert isinstance(peer, SimDevice)
        self.write(handle, offset, peer._blocks[source][source_offset : source_offset + nbytes])
        return True

    def _copy(self, target: Bytes, source: Bytes) -> None:
        self._strike("copy")
        self.queue.submit("a copy", np.copyto, target, source)

    def synchronize(self) -> None:
        self.queue.wait()

    def view(self, tensor: Tensor) -> NDArray[Any]:
        """A tensor's memory, which only queued work may touch."""
        return host_view(self._blocks[tensor.handle], tensor.meta, tensor.offset)

    def launch(self, name: str, kernel: Callable[..., Any], *args: Any) -> None:
        if self._faults and (late := self._strike("launch")):
            kernel, args = _raise, (late,)
        self.queue.submit(name, kernel, *args)

    @contextmanager
    def inject(self, kind: str, *, after: int = 0, times: int = 1) -> Iterator[Fault]:
        """Inside the block, let `after` events pass and make the next `times` fail.

        The kinds are "alloc", "copy", "launch", "late" (a kernel that fails once it runs) and
        "lost" (the device goes away at a launch).
        """
        fault = Fault(kind, after, times)
        self._faults.append(fault)
        try:
            yield fault
        finally:
            self._faults.remove(fault)

    def _strike(self, event: str) -> Fault | None:
        """Raise the fault that is due, or return it if it is a late one."""
        for fault in self._faults:
            if fault.strikes(event):
                if fault.kind == "late":
                    return fault
                raise fault.error()
        return None


def _raise(fault: Fault) -> None:
    raise fault.error()


class XpuDevice(SimDevice):
    @classmethod
    def count(cls) -> int:
        return 1

    @classmethod
    def describe(cls, index: int) -> str:
        return f"simulated fixed-function chip, {cls.capacity >> 30} GiB"
