"""Counting what ran where."""

from __future__ import annotations

from collections import Counter
from contextlib import AbstractContextManager

from phisdk.core.observers import Event, Observer
from phisdk.core.place import Place
from phisdk.dispatch.config import observe


class Trace(Observer):
    def __init__(self) -> None:
        self.launches: Counter[str] = Counter()
        """Every kernel run, by op name."""
        self.kernels: Counter[str] = Counter()
        """The same launches, by the name of the kernel that was chosen."""
        self.launches_by_place: Counter[Place] = Counter()
        self.fallbacks: Counter[str] = Counter()
        self.reasons: dict[str, str] = {}
        """Why each op in `fallbacks` first fell back."""
        self.transfers = 0
        self.bytes_moved = 0

    def enter(self, event: Event) -> None:
        if event.kind == "launch":
            self.launches[event.name] += 1
            self.kernels[event.detail] += 1
            self.launches_by_place[event.place] += 1
        elif event.kind == "fallback":
            self.fallbacks[event.name] += 1
            self.reasons.setdefault(event.name, event.detail)
        elif event.kind == "transfer":
            self.transfers += 1
            self.bytes_moved += event.nbytes

    def __repr__(self) -> str:
        return (
            f"Trace({self.launches.total()} launches, {self.fallbacks.total()} fallbacks, "
            f"{self.bytes_moved:,} bytes moved)"
        )


def trace() -> AbstractContextManager[Trace]:
    """Count launches, fallbacks and bytes moved between places inside a `with` block."""
    return observe(Trace())
