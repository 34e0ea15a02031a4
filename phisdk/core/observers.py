"""The one hook behind the trace, the profiler, the fallback report and the numerics check."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

from phisdk.core.place import Place


@dataclass(slots=True)
class Event:
    """Something that takes time. Events nest: an op holds its transfers and launches.

    - `op`: a call of an op, with its `context`, flat `inputs` and, on exit, `outputs`.
    - `launch`: one run of the kernel named by `detail`.
    - `fallback`: an op's trip to the CPU, for the reason in `detail`.
    - `transfer`: `nbytes` copied from `source` to `place`.
    """

    kind: Literal["op", "launch", "fallback", "transfer"]
    name: str
    place: Place
    detail: str = ""
    nbytes: int = 0
    source: Place | None = None
    context: Any = None
    inputs: Sequence[Any] = ()
    outputs: Sequence[Any] = ()
    failed: bool = False


class Observer:
    """Subclass this and pass it to `phisdk.observe`."""

    def enter(self, event: Event) -> None:
        """Called before the event's work."""

    def exit(self, event: Event) -> None:
        """Called after it, also when it failed."""


OBSERVERS: ContextVar[tuple[Observer, ...]] = ContextVar("phisdk.observers", default=())


def report(event: Event, work: Callable[..., Any], *args: Any) -> Any:
    """Run `work(*args)` as `event`."""
    observers = OBSERVERS.get()
    for observer in observers:
        observer.enter(event)
    try:
        return work(*args)
    except BaseException:
        event.failed = True
        raise
    finally:
        for observer in reversed(observers):
            observer.exit(event)
