"""The policy for running an op on the CPU instead of its device."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from phisdk.core.errors import FallbackError, FallbackWarning
from phisdk.core.observers import OBSERVERS, Event, report
from phisdk.core.place import Place
from phisdk.dispatch.config import MODE

FORCED = "fallback is forced for it"

_WARNED: set[tuple[str, str]] = set()


def fall_back(name: str, place: Place, reason: str, work: Callable[..., Any], *args: Any) -> Any:
    """Run `work(*args)` as a counted fallback, unless that is forbidden."""
    check_allowed(name, place, reason)
    if OBSERVERS.get():
        return report(Event("fallback", name, place, reason), work, *args)
    return work(*args)


def check_allowed(name: str, place: Place, reason: str) -> None:
    policy = MODE.get().policy
    if policy == "error":
        raise FallbackError(f"{name} cannot run on {place}, and fallback is forbidden: {reason}")
    if policy == "warn" and reason != FORCED and (name, place.backend) not in _WARNED:
        warnings.warn(f"{name} runs on the CPU, not on {place}: {reason}", FallbackWarning, 4)
        _WARNED.add((name, place.backend))
