"""Settings that change how calls are planned. Each thread and task has its own."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

from phisdk.core.errors import InvalidArgumentError
from phisdk.core.observers import OBSERVERS, Observer
from phisdk.dispatch.op import find_op

_O = TypeVar("_O", bound=Observer)
POLICIES = ("warn", "allow", "error")


@dataclass(frozen=True, eq=False)
class Mode:
    """Part of every plan's key, so that a setting costs nothing at run time.

    None leaves a setting to the environment.
    """

    fallback: str | None = None
    force_fallback: frozenset[str] | None = None
    observed: bool = False
    tracing: bool = False

    def changed(self, **changes: Any) -> Mode:
        return _mode(**(vars(self) | changes))

    @property
    def policy(self) -> str:
        variable = "PHISDK_FALLBACK"
        return self.fallback or _policy(os.environ.get(variable, "").strip() or "warn", variable)

    def forces(self, name: str, computes: bool = True) -> bool:
        forced = self.force_fallback
        if forced is None:
            forced = _op_names(os.environ.get("PHISDK_FORCE_FALLBACK", ""), "PHISDK_FORCE_FALLBACK")
        return name in forced or (computes and "*" in forced)


_mode = lru_cache(maxsize=256)(Mode)
MODE: ContextVar[Mode] = ContextVar("phisdk.mode", default=Mode().changed())  # noqa: B039


def _policy(value: Any, setting: str) -> str:
    policy = str(value).strip().lower()
    if policy not in POLICIES:
        raise InvalidArgumentError(f"{setting} must be warn, allow or error, not {value!r}")
    return policy


def _op_names(value: Any, setting: str) -> frozenset[str]:
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    names: set[str] = set()
    for item in items:
        for word in re.findall(r"[^,;\s]+", item) if isinstance(item, str) else [item]:
            try:
                names.add("*" if word == "*" else find_op(word).name)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"{setting}: {error}") from None
    return frozenset(names)


@contextmanager
def using(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def config(*, fallback: str | None = None, force_fallback: Any = None) -> Iterator[None]:
    """Change settings inside a `with` block.

    `fallback` is "warn" (once for each op, with the reason), "allow" or "error".
    `force_fallback` names ops to run on the CPU; "*" is every op that computes.
    """
    mode = MODE.get()
    if fallback is not None:
        mode = mode.changed(fallback=_policy(fallback, "fallback"))
    if force_fallback is not None:
        mode = mode.changed(force_fallback=_op_names(force_fallback, "force_fallback"))
    with using(MODE, mode):
        yield


@contextmanager
def observe(observer: _O) -> Iterator[_O]:
    """Show `observer` every op, launch, fallback and transfer inside a `with` block."""
    mode = MODE.get().changed(observed=True)
    with using(OBSERVERS, (*OBSERVERS.get(), observer)), using(MODE, mode):
        yield observer


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide work from observers, such as an observer's own."""
    with using(OBSERVERS, ()), using(MODE, MODE.get().changed(observed=False)):
        yield
