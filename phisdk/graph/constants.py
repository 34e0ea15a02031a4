"""Engines that have weights built in: one for each set of weights, and never a stale one."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from operator import attrgetter
from typing import Any, Generic, TypeVar

from phisdk.core.locks import fork_safe_lock
from phisdk.core.tensor import Tensor

_E = TypeVar("_E")

MOST_REBUILDS = 2
"""A weight that changes more often than this in quick succession becomes an input."""
STABLE_RUNS = 32
"""After this many runs without a change, a weight counts as constant again."""

Weights = Mapping[int, Tensor]

# These are read for every weight on every run.
_SHARED, _VERSION, _VIEW = attrgetter("shared"), attrgetter("version"), attrgetter("offset", "meta")


class _Built(Generic[_E]):
    def __init__(self, constants: Weights) -> None:
        self.engine: _E | None = None
        self.runs = 0
        self.versions = [x.storage.version for x in constants.values()]
        # A weak method, so that no cycle keeps a replaced engine's memory.
        release = weakref.WeakMethod(self._release)

        def on_freed(_: Any) -> None:
            if method := release():
                method()

        self._storages = {at: weakref.ref(x.storage, on_freed) for at, x in constants.items()}

    def _release(self) -> None:
        self.engine = None

    def changed(self) -> set[int]:
        """The weights that have been written to or freed since."""
        pairs = zip(self._storages.items(), self.versions, strict=True)
        return {at for (at, ref), version in pairs if getattr(ref(), "version", None) != version}


class EnginesByWeights(Generic[_E]):
    """The engines of one region. Each is freed with the first of its weights."""

    def __init__(self) -> None:
        self._built: dict[Hashable, _Built[_E]] = {}
        self._changes: Counter[int] = Counter()
        self._variable: set[int] = set()
        self._last_seen: list[tuple[Any, int]] = []
        self._unchanged_runs = 0
        self._lock = fork_safe_lock()

    def get(self, weights: Weights, update: Callable[[Weights, _E | None], _E]) -> _E:
        """The engine for these weights, as `update(constants, engine)` returns it.

        `update` is given None if there is no engine yet. Weights that are not among `constants`
        must be passed to the engine as inputs.
        """
        with self._lock:
            if self._variable:
                self._watch_variables(weights)
            constants, key, versions = self._constants(weights)
            built = self._built.get(key)
            if built is None or built.engine is None or built.versions != versions:
                self._drop_stale()
                constants, key, _ = self._constants(weights)
                built = self._built.setdefault(key, _Built(constants))
            engine = built.engine = update(constants, built.engine)
            built.runs += 1
            return engine

    def _constants(self, weights: Weights) -> tuple[Weights, Hashable, list[int]]:
        """Those that can be built in, what tells them from all others, and their versions.

        Memory that is shared with other libraries can change unseen.
        """
        storages = [x.storage for x in weights.values()]
        if self._variable or any(map(_SHARED, storages)):
            pairs = zip(weights.items(), storages, strict=True)
            weights = {at: x for (at, x), y in pairs if not (y.shared or at in self._variable)}
            storages = [x.storage for x in weights.values()]
        key = (*weights, *map(id, storages), *map(_VIEW, weights.values()))
        return weights, key, list(map(_VERSION, storages))

    def _drop_stale(self) -> None:
        changed: set[int] = set()
        for key, built in list(self._built.items()):
            if stale := built.changed():
                del self._built[key]
                changed |= stale
                if built.runs >= STABLE_RUNS:
                    self._changes.clear()
        self._changes.update(changed)
        if often := {at for at in changed if self._changes[at] > MOST_REBUILDS}:
            self._variable |= often
            self._unchanged_runs = 0
            self._built.clear()

    def _watch_variables(self, weights: Weights) -> None:
        storages = [weights[at].storage for at in self._variable]
        seen = [(weakref.ref(storage), storage.version) for storage in storages]
        self._unchanged_runs = self._unchanged_runs + 1 if seen == self._last_seen else 0
        self._last_seen = seen
        if self._unchanged_runs >= STABLE_RUNS:
            self._variable.clear()
            self._changes.clear()
            self._built.clear()
