"""Streams and events. A device has one in-order queue, which every stream stands for."""

from __future__ import annotations

import time
from typing import Any

import torch

from phisdk.core.errors import PreconditionError
from phisdk.dispatch.discovery import get_runtime
from phisdk.torch import _private
from phisdk.torch.devices import device_of, place_of


class Stream(torch.Stream):
    @_private.hidden_from_dynamo
    def __new__(cls, device: Any = None, priority: int = 0) -> Stream:
        return super().__new__(cls, device_of(place_of(device)))

    def synchronize(self) -> None:
        get_runtime(place_of(self.device)).synchronize()

    def query(self) -> bool:
        """Waits, since a plugin cannot be asked whether its queue is empty."""
        self.synchronize()
        return True

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: torch.Stream) -> None:
        if stream.device != self.device:
            Stream(stream.device).synchronize()


class Event:
    """With `enable_timing`, recording waits for the queue and reads the host's clock."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self._timed = enable_timing
        self._stream: Stream | None = None
        self._time: float | None = None

    def record(self, stream: torch.Stream | None = None) -> None:
        self._stream = Stream(stream and stream.device)
        if self._timed:
            self.synchronize()
            self._time = time.perf_counter()

    def wait(self, stream: torch.Stream | None = None) -> None:
        if self._stream:
            Stream(stream and stream.device).wait_stream(self._stream)

    def synchronize(self) -> None:
        if self._stream:
            self._stream.synchronize()

    def query(self) -> bool:
        self.synchronize()
        return True

    def elapsed_time(self, end: Event) -> float:
        """Milliseconds."""
        if self._time is None or end._time is None:
            raise PreconditionError("both events must be made with enable_timing=True and recorded")
        return 1000 * (end._time - self._time)
