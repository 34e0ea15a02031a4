"""Bounded caches of programs and of their parts."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from phisdk.core.locks import fork_safe_lock
from phisdk.dispatch.plan_cache import remember

_T = TypeVar("_T")

KEPT_PROGRAMS = 128
_LOCK = fork_safe_lock()


class Recent(Generic[_T]):
    """Keeps the values that were last asked for."""

    def __init__(self) -> None:
        self._values: OrderedDict[Hashable, _T] = OrderedDict()

    def get(self, key: Hashable, make: Callable[..., _T], *arguments: Any) -> _T:
        with _LOCK:
            if (value := self._values.get(key)) is not None:
                self._values.move_to_end(key)
                return value
        value = make(*arguments)
        with _LOCK:
            self._values[key] = value
            if len(self._values) > KEPT_PROGRAMS:
                self._values.popitem(last=False)
        return value

    def forget(self, key: Hashable) -> None:
        with _LOCK:
            self._values.pop(key, None)


def like_a_plan(function: Callable[..., _T]) -> Callable[..., _T]:
    """Caches `function` until a backend or a kernel is registered or removed."""
    known: dict[Any, Any] = {}

    @functools.wraps(function)
    def cached(*key: Any) -> _T:
        try:
            return known[key]
        except KeyError:
            value: Any = function(*key)
            remember(known, key, value)
            return value

    return cached
