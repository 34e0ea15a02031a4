"""Events in the Trace Event Format, which Perfetto reads."""

from __future__ import annotations

import threading
import time
from typing import Any

from phisdk.core.device import MemoryStats
from phisdk.core.observers import Event
from phisdk.core.place import Place

MOST_EVENTS = 500_000
"""Later events are left out of the timeline, which says how many."""
_HOST = "host"
_TRACKS = {"launch": "kernels", "transfer": "transfers"}


class Timeline:
    """Ops nest on the host's threads. Each place has tracks for kernels, transfers and memory."""

    def __init__(self) -> None:
        self._start, self._dropped = time.perf_counter(), 0
        self._events: list[dict[str, Any]] = []
        self._processes: dict[str, int] = {}
        self._tracks: dict[tuple[int, str], int] = {}
        self._memory: dict[Place, tuple[int, int]] = {}

    def add_span(self, event: Event, start: float, seconds: float) -> None:
        track, thread = _TRACKS.get(event.kind), threading.current_thread().name
        pid = self._process(str(event.place) if track else _HOST)
        name = f"{track or 'ops'} ({thread})"
        tid = self._tracks.setdefault((pid, name), len(self._tracks) + 1000)
        details = {"detail": event.detail, "bytes": event.nbytes, "call": event.context}
        args = {key: value for key, value in details.items() if value}
        span = {"ph": "X", "cat": event.kind, "name": event.name, "tid": tid, "dur": seconds * 1e6}
        self._add(pid, start, span, args)

    def add_memory(self, place: Place, now: float, stats: MemoryStats) -> None:
        if self._memory.get(place) != (stats.allocated, stats.reserved):
            self._memory[place] = stats.allocated, stats.reserved
            args = {"allocated": stats.allocated, "reserved": stats.reserved}
            self._add(self._process(str(place)), now, {"ph": "C", "name": "memory"}, args)

    def _process(self, name: str) -> int:
        return self._processes.setdefault(name, len(self._processes) + 1)

    def _add(self, pid: int, when: float, fields: dict[str, Any], args: dict[str, Any]) -> None:
        if len(self._events) < MOST_EVENTS:
            self._events.append(
                fields | {"pid": pid, "ts": (when - self._start) * 1e6, "args": args}
            )
        else:
            self._dropped += 1

    def as_json(self) -> dict[str, Any]:
        labels = [
            {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
            for name, pid in self._processes.items()
        ] + [
            {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}
            for (pid, name), tid in self._tracks.items()
        ]
        # Contexts become text only now, which keeps that out of the times being measured.
        for args in (event["args"] for event in self._events if "call" in event["args"]):
            args["call"] = str(args["call"])
        events = sorted(self._events, key=lambda event: event["ts"])
        return {"traceEvents": labels + events, "otherData": {"dropped_events": self._dropped}}
