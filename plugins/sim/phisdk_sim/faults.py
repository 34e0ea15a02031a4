"""Faults that a test asks the simulator for."""

from __future__ import annotations

from dataclasses import dataclass

from phisdk.plugin import errors

EVENTS = {"alloc": "alloc", "copy": "copy", "launch": "launch", "late": "launch", "lost": "launch"}
"""Each kind of fault, and the event that it counts and strikes."""


@dataclass(eq=False)
class Fault:
    kind: str
    after: int
    times: int
    fired: int = 0
    """How often it has struck."""

    def __post_init__(self) -> None:
        self.kind = str(self.kind).strip().lower()
        if self.kind not in EVENTS:
            raise errors.InvalidArgumentError(
                f"there is no fault {self.kind!r}; there are {', '.join(EVENTS)}"
            )

    def strikes(self, event: str) -> bool:
        if EVENTS[self.kind] != event or self.fired >= self.times:
            return False
        self.after -= 1
        self.fired += self.after < 0
        return self.after < 0

    def error(self) -> Exception:
        kind = {"alloc": MemoryError, "lost": errors.DeviceLostError}.get(self.kind, RuntimeError)
        return kind(f"injected {self.kind} fault")
