"""Errors that a queued kernel finds, such as a bad index, raised at the next wait."""

from __future__ import annotations

from threading import Thread, current_thread
from typing import TYPE_CHECKING, Literal

import numpy as np

from phisdk.core.errors import PhiError
from phisdk.core.locks import fork_safe_lock

if TYPE_CHECKING:
    from phisdk.core.runtime import Runtime


class LateErrors:
    """One int32 on the device, at `handle`, in which a kernel stores a code to report a fault.

    Get the code once, when building the kernel, and set `armed` after each launch.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._errors: list[tuple[type[PhiError], str]] = []
        self._lock = fork_safe_lock()
        self.handle = runtime.device.alloc(4)
        self._launchers: set[Thread] = set()
        self._clear()

    @property
    def armed(self) -> bool:
        return bool(self._launchers)

    @armed.setter
    def armed(self, armed: Literal[True]) -> None:
        self._launchers.add(current_thread())

    def code(self, error: type[PhiError], message: str) -> int:
        """The non-zero code for an error. Keep `message` free of sizes, so that codes are few."""
        with self._lock:
            if (error, message) not in self._errors:
                self._errors.append((error, message))
            return self._errors.index((error, message)) + 1

    def raise_pending(self) -> None:
        device, word = self._runtime.device, np.zeros(1, np.int32)
        with self._lock:
            launchers = self._launchers.copy()
            self._launchers -= launchers
            device.read(self.handle, 0, word.view(np.uint8))
            device.synchronize()
            if word[0]:
                self._clear()
                kind, message = self._errors[word[0] - 1]
                error = kind(f"{message} (on {self._runtime.place})")
                error.threads = launchers | self._launchers
                raise error

    def _clear(self) -> None:
        zero = np.zeros(4, np.uint8)
        self._runtime.device.write(self.handle, 0, zero)
        self._runtime.device.synchronize()
