"""Streams and events. A device has one in-order queue, which every stream stands for."""

from __future__ import annotations

import time
from typing import Any

import torch

from phisdk.core.errors import PreconditionError
from phisdk.dispatch.discovery import get_runtime
from phisdk.torch import _private, builtin_types
from phisdk.torch.current import current_device, set_device
from phisdk.torch.devices import TYPE, index_of, place_of

_TYPE_NUMBER = int(_private.DEVICE_TYPE)


class Stream(torch.Stream):
    """What `torch.Stream` gives for a phi device."""

    _entered_from: list[int]

    @_private.hidden_from_dynamo
    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> Stream:
        index = index_of(identity.get("device_index", device))
        self = super().__new__(cls, stream_id=0, device_index=index, device_type=_TYPE_NUMBER)
        self._entered_from = []
        return self

    def __enter__(self) -> Stream:
        self._entered_from.append(current_device())
        set_device(self.device)
        return self

    def __exit__(self, *error: object) -> None:
        set_device(self._entered_from.pop())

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


class Event(torch.Event):
    """With `enable_timing`, recording waits for the queue and reads the host's clock."""

    @_private.hidden_from_dynamo
    def __new__(cls, *args: Any, **options: Any) -> Event:
        return super().__new__(cls, TYPE)

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self._timed = enable_timing
        self._stream: Stream | None = None
        self._time: float | None = None

    @property
    def device(self) -> torch.device:
        return self._stream.device if self._stream else torch.device(TYPE)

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


class _GenericEvent(Event):
    """With the arguments of `torch.Event`."""

    def __init__(self, device: Any = None, **options: bool) -> None:
        super().__init__(**options)


def _is_ours(device: Any = None, *rest: Any, **options: Any) -> bool:
    """With no device, PyTorch means the accelerator."""
    if "device_type" in options:
        return bool(options["device_type"] == _TYPE_NUMBER)
    return not rest and (device is None or torch.device(device).type == TYPE)


def install() -> None:
    builtin_types.specialize(torch.Stream, Stream, _is_ours)
    builtin_types.specialize(torch.Event, _GenericEvent, _is_ours)
