"""The simulator's queue: work runs in order, and only when something waits for it."""

from __future__ import annotations

import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from phisdk.plugin import errors, fork_safe_lock

DEPTH = 1024
"""As on real hardware, a full queue makes the host wait."""


class Queue:
    def __init__(self) -> None:
        self._work: deque[tuple[str, Callable[..., Any], Any, threading.Thread]] = deque()
        self._culprits: set[threading.Thread] = set()
        self._failure: tuple[str, Exception] | None = None
        self._lock = fork_safe_lock()

    def __len__(self) -> int:
        return len(self._work)

    def submit(self, name: str, work: Callable[..., Any], *args: Any) -> None:
        self._work.append((name, work, args, threading.current_thread()))
        if len(self._work) >= DEPTH:
            self.drain()

    def drain(self) -> None:
        """Run everything. A failure is kept for `wait`, and the work behind it still runs."""
        with self._lock:
            if not self._work:
                return
            with _interrupt_deferred():
                for _ in range(len(self._work)):
                    name, work, args, thread = self._work.popleft()
                    try:
                        work(*args)
                    except Exception as error:
                        self._failure = self._failure or (name, error)
                        self._culprits.add(thread)

    def wait(self) -> None:
        with self._lock:
            self.drain()
            failure, self._failure = self._failure, None
            culprits, self._culprits = self._culprits, set()
        if failure:
            name, error = failure
            kind = type(error) if isinstance(error, errors.PhiError) else errors.KernelError
            late = kind(f"{name}: {error}")
            late.threads = culprits
            try:
                raise late from error
            finally:
                del failure, error, late  # Their tracebacks hold this frame, and so the caller's.


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Ctrl-C does not stop real hardware halfway through a kernel, so it waits here too."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received = []
    signal.signal(signal.SIGINT, lambda *details: received.append(details))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])
