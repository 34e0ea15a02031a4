"""Where the time and the bytes go, as a table and as a timeline."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rich.table import Column, Table

from phisdk.core.locks import fork_safe_lock
from phisdk.core.observers import Event, Observer
from phisdk.core.place import CPU, Place
from phisdk.dispatch.config import observe
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.discovery import get_runtime
from phisdk.dispatch.selection import select
from phisdk.tools.missing import MissingKernel, missing_primitives, signature
from phisdk.tools.timeline import Timeline


@dataclass
class Row:
    """All launches of one kernel on one place, or all transfers in one direction."""

    kind: str
    name: str
    place: str
    calls: int = 0
    seconds: float = 0
    nbytes: int = 0
    """Moved by a transfer; in the inputs and outputs of a kernel."""


@dataclass(slots=True)
class _Open:
    event: Event
    start: float
    missing: MissingKernel | None
    bytes_moved: int = 0
    launches: int = 0


class _Stack(threading.local):
    def __init__(self) -> None:
        self.open: list[_Open] = []


class Profile(Observer):
    """What `profile` records. Totals cover everything; the timeline has a stated limit."""

    def __init__(self, wait: bool = True) -> None:
        self.peak_memory: dict[str, int] = {}
        """The most bytes seen in live tensors, on each device whose memory phisdk manages."""
        self._wait, self._timeline = wait, Timeline()
        self._rows: dict[tuple[str, str, Place], Row] = {}
        self._missing: dict[tuple[str, str, Place, str], MissingKernel] = {}
        self._stack, self._lock = _Stack(), fork_safe_lock()

    def enter(self, event: Event) -> None:
        missing = self._missing_for(event)
        self._stack.open.append(_Open(event, time.perf_counter(), missing))

    def exit(self, event: Event) -> None:
        try:
            if self._wait and event.kind in ("launch", "transfer") and not event.failed:
                get_runtime(event.place).synchronize()
        finally:
            self._record(self._stack.open.pop(), time.perf_counter())

    def _missing_for(self, event: Event) -> MissingKernel | None:
        """The kernel whose absence causes this event, unless an outer event already counts it."""
        outer = self._stack.open
        ctx: KernelContext | None = None
        if event.kind == "fallback":
            route = "fallback"
            if outer and outer[-1].event.kind == "op" and outer[-1].event.name == event.name:
                ctx = outer[-1].event.context
        elif event.kind == "op" and event.place is not CPU:
            route, ctx = "decomposed", event.context
            if select(event.context).route != "decomposition":
                return None
            if any(item.missing for item in outer):
                return None
        else:
            return None
        key = (event.name, ctx.dtype.name if ctx else "", event.place, route)
        with self._lock:
            if key not in self._missing:
                made = MissingKernel(event.name, key[1], str(event.place), route, event.detail)
                if ctx:
                    made.signature = signature(ctx.op)
                    made.primitives = sorted(missing_primitives(ctx) - {event.name})
                self._missing[key] = made
            return self._missing[key]

    def _record(self, done: _Open, end: float) -> None:
        event, seconds = done.event, end - done.start
        done.launches += event.kind == "launch" and event.place is not CPU
        done.bytes_moved += event.nbytes if event.kind == "transfer" else 0
        for outer in self._stack.open[-1:]:
            outer.launches += done.launches
            outer.bytes_moved += done.bytes_moved
        with self._lock:
            self._timeline.add_span(event, done.start, seconds)
            self._note_memory(event.place, end)
            if event.kind in ("launch", "transfer"):
                key = (event.kind, event.name, event.place)
                row = self._rows.setdefault(key, Row(event.kind, event.name, str(event.place)))
                row.calls += 1
                row.seconds += seconds
                row.nbytes += event.nbytes or _footprint(event.context)
            if missing := done.missing:
                missing.calls += 1
                missing.seconds += seconds
                missing.bytes_moved += done.bytes_moved
                missing.launches += done.launches

    def _note_memory(self, place: Place, now: float) -> None:
        if (stats := get_runtime(place).memory_stats()).reserved:
            self._timeline.add_memory(place, now, stats)
            self.peak_memory[str(place)] = max(self.peak_memory.get(str(place), 0), stats.allocated)

    def rows(self) -> list[Row]:
        """Kernels and transfers, slowest first."""
        return sorted(self._rows.values(), key=lambda row: -row.seconds)

    def missing_kernels(self) -> list[MissingKernel]:
        """What to write next: the ops that fell back or decomposed, costliest first."""
        found = [missing for missing in self._missing.values() if missing.calls]
        return sorted(found, key=lambda missing: (-missing.seconds, -missing.bytes_moved))

    def table(self, limit: int = 20) -> Table:
        """`rows`, for `rich.print`."""
        rows = self.rows()
        total = sum(row.seconds for row in rows) or 1
        table = _table("Profile", ["kernel or transfer", "place"], ["calls", "ms", "share", "MB"])
        for row in rows[:limit]:
            figures = f"{row.seconds * 1e3:,.2f}", f"{row.seconds / total:.0%}", _mb(row.nbytes)
            table.add_row(row.name, row.place, f"{row.calls:,}", *figures)
        notes = [f"peak on {place}: {_mb(peak)} MB" for place, peak in self.peak_memory.items()]
        table.caption = "; ".join([f"{len(rows) - limit} more"] * (len(rows) > limit) + notes)
        return table

    def missing_table(self, limit: int = 10) -> Table:
        """`missing_kernels`, for `rich.print`."""
        found = self.missing_kernels()
        table = _table(
            "What to write next", ["op", "dtype", "runs by"], ["calls", "ms", "MB moved"]
        )
        table.add_column("or these primitives", overflow="fold")
        for m in found[:limit]:
            figures = f"{m.calls:,}", f"{m.seconds * 1e3:,.2f}", _mb(m.bytes_moved)
            table.add_row(m.op, m.dtype, m.route, *figures, ", ".join(m.primitives))
        first = next((missing.signature for missing in found if missing.signature), "")
        table.caption = first and f"start with: {first}" if found else "every op has a kernel"
        return table

    def as_json(self) -> dict[str, Any]:
        return {
            "rows": [asdict(row) for row in self.rows()],
            "missing_kernels": [asdict(missing) for missing in self.missing_kernels()],
            "peak_memory": self.peak_memory,
        }

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the timeline as JSON that https://ui.perfetto.dev opens."""
        with self._lock:
            trace = self._timeline.as_json()
        Path(path).write_text(json.dumps(trace), encoding="utf-8")


def _footprint(ctx: KernelContext | None) -> int:
    return sum(meta.nbytes for meta in (*ctx.tensors.values(), *ctx.outputs)) if ctx else 0


def _mb(nbytes: int) -> str:
    return f"{nbytes / 1e6:,.2f}"


def _table(title: str, words: list[str], figures: list[str]) -> Table:
    columns = [Column(word, no_wrap=True) for word in words]
    table = Table(*columns, title=title, box=None, title_justify="left", caption_justify="left")
    for name in figures:
        table.add_column(name, justify="right", no_wrap=True)
    return table


@contextmanager
def profile(*, wait: bool = True) -> Iterator[Profile]:
    """Time every kernel and transfer inside a `with` block.

    With `wait`, each is waited for, so that its time is its own and not the next reader's.
    """
    with observe(Profile(wait)) as recorded:
        yield recorded
