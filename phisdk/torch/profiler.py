"""Kernels, transfers and memory of phi devices in `torch.profiler`.

PyTorch takes device events only from C++. So each is recorded as a host range whose name says what
it stands for, and is turned into a device event when the results are read.
"""

from __future__ import annotations

import functools
import gzip
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.profiler import DeviceType, ProfilerActivity

from phisdk.core.observers import Event, Observer
from phisdk.core.place import CPU
from phisdk.dispatch.config import observe
from phisdk.torch import _private
from phisdk.torch.devices import PLACES, RUNTIMES, TYPE

_PREFIX = f"[{TYPE}] "
_KERNEL, _COPY, _MEMORY = "kernel", "gpu_memcpy", "memory"
"""The first two are the categories that trace viewers know."""
_MEMORY_EVENT = "[memory]"


class _Mark(NamedTuple):
    """What a host range stands for. The text of a memory mark is the change and the new total."""

    kind: str
    device: int
    text: str

    def range(self) -> Any:
        return _private.profiler_range(f"{_PREFIX}{self.kind} {self.device} {self.text}")

    @staticmethod
    def named(name: str) -> _Mark | None:
        if not name.startswith(_PREFIX):
            return None
        kind, device, text = name.removeprefix(_PREFIX).split(" ", 2)
        return _Mark(kind, int(device), text)


class _Ranges(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[_Mark, Any] | None] = []


class _Timer(Observer):
    """Waits for each kernel and transfer, so that its range is as long as its work."""

    def __init__(self) -> None:
        self._ranges = _Ranges()

    def enter(self, event: Event) -> None:
        opened = None
        if mark := _mark_of(event):
            opened = mark, mark.range()
            opened[1].__enter__()
        self._ranges.open.append(opened)

    def exit(self, event: Event) -> None:
        if opened := self._ranges.open.pop():
            mark, host_range = opened
            try:
                if not event.failed:
                    RUNTIMES[mark.device].synchronize()
            finally:
                host_range.__exit__(None, None, None)


def _mark_of(event: Event) -> _Mark | None:
    if event.kind == "launch" and event.place in PLACES:
        return _Mark(_KERNEL, PLACES.index(event.place), f"{event.place.backend}::{event.name}")
    if event.kind == "transfer":
        place = event.source if event.place is CPU else event.place
        if place in PLACES:
            return _Mark(_COPY, PLACES.index(place), f"Memcpy {event.source} to {event.place}")
    return None


class _MemoryWatch(Observer):
    """Marks each change in a device's allocated bytes. A release is noticed at the next op."""

    def __init__(self, device: int) -> None:
        self._device, self._runtime = device, RUNTIMES[device]
        self._allocated = self._runtime.memory_stats().allocated

    def enter(self, event: Event) -> None:
        self._look()

    exit = enter

    def _look(self) -> None:
        before, self._allocated = self._allocated, self._runtime.memory_stats().allocated
        if change := self._allocated - before:
            with _Mark(_MEMORY, self._device, f"{change} {self._allocated}").range():
                pass

    @contextmanager
    def watching(self) -> Iterator[None]:
        """`torch.empty` runs no op that an observer would see, so allocation is watched too."""
        allocator = self._runtime.allocator
        allocate = allocator.allocate

        def watched(*args: Any) -> Any:
            self._look()
            block = allocate(*args)
            self._look()
            return block

        vars(allocator)["allocate"] = watched
        try:
            with observe(self):
                yield
        finally:
            del vars(allocator)["allocate"]
            self._look()


class _Altered:
    """One of PyTorch's read-only results, some of whose methods give other answers."""

    def __init__(self, original: Any, **answers: Any) -> None:
        self._original, self._answers = original, answers

    def __getattr__(self, name: str) -> Any:
        if name in self._answers:
            return lambda: self._answers[name]
        return getattr(self._original, name)


def _time_of_change(change: int, event: Any, callers: Sequence[Any]) -> int:
    """PyTorch charges a change in memory to every range that holds its time."""
    if not callers:
        return event.start_ns()
    if change < 0:
        return callers[0].start_ns() - 1  # A release is older than the op that noticed it.
    return callers[-1].start_ns() + 1  # Inside the op, but outside the Python frames that run it.


def _with_device_events(events: Sequence[Any]) -> Iterator[Any]:
    callers: dict[int, list[Any]] = {}
    for event in sorted(events, key=lambda event: (event.start_ns(), -event.end_ns())):
        stack = callers.setdefault(event.start_thread_id(), [])
        while stack and stack[-1].end_ns() < event.end_ns():
            stack.pop()
        mark = _Mark.named(event.name())
        if mark is None:
            if event.correlation_id():  # Python frames have none.
                stack.append(event)
            yield event
            continue
        where = {"device_type": DeviceType.PrivateUse1, "device_index": mark.device}
        if mark.kind == _MEMORY:
            change = int(mark.text.split()[0])
            when = _time_of_change(change, event, stack)
            yield _Altered(event, name=_MEMORY_EVENT, nbytes=change, start_ns=when, **where)
        else:
            caller = stack[-1].correlation_id() if stack else 0
            yield _Altered(event, name=mark.text, linked_correlation_id=caller, **where)


def _move_to_device_tracks(path: str) -> None:
    open_file: Callable[..., Any] = gzip.open if path.endswith(".gz") else open
    with open_file(path, "rt", encoding="utf-8") as file:
        trace = json.load(file)
    for event in trace["traceEvents"]:
        mark = _Mark.named(event.get("name", ""))
        if mark and mark.kind == _MEMORY:
            change, total = map(int, mark.text.split())
            event.update(name=_MEMORY_EVENT, cat="cpu_instant_event", ph="i", s="t")
            event["args"] = {
                "Device Type": int(DeviceType.PrivateUse1),
                "Device Id": mark.device,
                "Bytes": change,
                "Total Allocated": total,
            }
        elif mark:
            event.update(name=mark.text, cat=mark.kind, pid=f"{TYPE}:{mark.device}", tid=0)
    with open_file(path, "wt", encoding="utf-8") as file:
        json.dump(trace, file)


def _initialize(original: Any, self: Any, *args: Any, **options: Any) -> None:
    device = options.get("use_device")
    if device not in (TYPE, "cuda") or torch.device(device).type != TYPE:
        return original(self, *args, **options)
    original(self, *args, **options | {"use_device": None, "use_cpu": True})
    self.use_device = TYPE


def _start(original: Any, self: Any) -> None:
    original(self)
    if self.use_device == TYPE:
        self.phi_observers = observers = ExitStack()
        for device in range(len(PLACES) if self.profile_memory else 0):
            observers.enter_context(_MemoryWatch(device).watching())
        observers.enter_context(observe(_Timer()))


def _stop(original: Any, self: Any, *error: Any) -> Any:
    if observers := vars(self).pop("phi_observers", None):
        observers.close()
    return original(self, *error)


def _parse(original: Any, self: Any, result: Any, *args: Any, **options: Any) -> Any:
    if self.use_device == TYPE:
        result = _Altered(result, events=list(_with_device_events(result.events())))
    return original(self, result, *args, **options)


def _export(original: Any, self: Any, path: str, *args: Any, **options: Any) -> None:
    original(self, path, *args, **options)
    if self.use_device == TYPE:
        _move_to_device_tracks(path)


def install() -> None:
    wrappers = {
        "__init__": _initialize,
        "__exit__": _stop,
        "export_chrome_trace": _export,
        _private.PROFILER_START: _start,
        _private.PROFILER_PARSE: _parse,
    }
    profile = torch.autograd.profiler.profile
    for name, wrapper in wrappers.items():
        setattr(profile, name, _around(getattr(profile, name), wrapper))
    listed = torch.profiler.supported_activities
    for namespace in (torch.profiler, torch.profiler.profiler):
        namespace.supported_activities = lambda: listed() | {ProfilerActivity.PrivateUse1}


def _around(original: Any, wrapper: Any) -> Any:
    return functools.wraps(original)(lambda *args, **options: wrapper(original, *args, **options))
