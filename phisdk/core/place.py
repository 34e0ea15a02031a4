"""Where a tensor lives."""

from __future__ import annotations

import re
from typing import Any, ClassVar

from phisdk.core.errors import InvalidArgumentError
from phisdk.core.locks import fork_safe_lock
from phisdk.core.weak import WeakValues

BACKEND_NAME = re.compile(r"[a-z][a-z0-9_]{0,63}")
_PLACE = re.compile(rf"\s*({BACKEND_NAME.pattern})\s*(?::\s*([0-9]{{1,4}})\s*)?")


class Place:
    """A backend's name and a device index: `Place("sim:1")`, `Place("sim", 1)`, `Place("cpu")`.

    Equal places are one object, so they hash and compare at pointer speed.
    """

    __slots__ = ("__weakref__", "backend", "index")
    backend: str
    index: int
    _known: ClassVar[WeakValues[Place]] = WeakValues()

    def __new__(cls, place: str | Place, index: int | None = None) -> Place:
        if isinstance(place, Place) and index is None:
            return place
        text = place if index is None else f"{place}:{index}"
        match = _PLACE.fullmatch(text.lower()) if isinstance(text, str) else None
        if match is None:
            raise InvalidArgumentError(
                f"{text!r} is not a place: give a backend's name and an optional index, "
                "such as 'cpu' or 'sim:1'"
            )
        self = object.__new__(cls)
        self.backend, self.index = match[1], int(match[2] or 0)
        with _INTERNING:
            return cls._known.setdefault((self.backend, self.index), self)

    def __str__(self) -> str:
        return "cpu" if self is CPU else f"{self.backend}:{self.index}"

    def __repr__(self) -> str:
        return f"Place({str(self)!r})"

    def __lt__(self, other: Place) -> bool:
        return (self.backend, self.index) < (other.backend, other.index)

    def __reduce__(self) -> tuple[Any, ...]:
        return Place, (str(self),)


_INTERNING = fork_safe_lock()
CPU = Place("cpu")
