"""A table of weak references that runs no Python code when a value dies.

`weakref.WeakValueDictionary` does, and Python swallows a Ctrl-C that lands there.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Generic, TypeVar
from weakref import KeyedRef

_V = TypeVar("_V")


class WeakValues(Generic[_V]):
    """Threads that may add the same key must do so under a lock."""

    def __init__(self) -> None:
        self._references: dict[Any, Any] = {}
        self._dead: list[Any] = []

    def get(self, key: Any) -> _V | None:
        reference = self._references.get(key)
        return None if reference is None else reference()

    def setdefault(self, key: Any, value: _V) -> _V:
        self._drop_dead()
        if (known := self.get(key)) is not None:
            return known
        self._references[key] = KeyedRef(value, self._dead.append, key)
        return value

    def values(self) -> list[_V]:
        found = [reference() for reference in list(self._references.values())]
        return [value for value in found if value is not None]

    def _drop_dead(self) -> None:
        while self._dead:
            with suppress(IndexError):  # Another thread took the last one.
                dead = self._dead.pop()
                key = dead.key
                if self._references.get(key) is dead:
                    del self._references[key]
