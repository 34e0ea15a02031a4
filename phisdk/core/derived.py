"""Transformed weights, each kept until its source is written to or freed."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any

from phisdk.core.locks import fork_safe_lock

if TYPE_CHECKING:
    from phisdk.core.tensor import Tensor


class _Entry(weakref.ref[Any]):
    """Refers to the source's storage, which owns the result and so frees it without our help."""

    __slots__ = ("key", "nbytes")
    key: Hashable
    nbytes: int


class DerivedCache:
    """Drops the least recently used beyond `limit` bytes, and everything when memory runs out."""

    def __init__(self, limit: int) -> None:
        self.limit, self._nbytes = limit, 0
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._freed: list[_Entry] = []
        self._lock = fork_safe_lock()

    @property
    def nbytes(self) -> int:
        with self._lock:
            while self._freed:
                entry = self._freed.pop()
                if self._entries.get(entry.key) is entry:
                    self._drop(entry.key)
            return self._nbytes

    def get(self, source: Tensor, how: Hashable, make: Callable[[Tensor], Tensor]) -> Tensor:
        """`make(source)`, from the cache if `source` has not changed since."""
        storage = source.storage
        if storage.shared:
            return make(source)
        key = (id(storage), source.offset, source.meta, how)
        with self._lock:
            if storage.derived and (kept := storage.derived.get(key)) is not None:
                self._entries.move_to_end(key)
                return kept
        version = storage.version
        result = make(source)
        entry = _Entry(storage, self._freed.append)
        entry.key, entry.nbytes = key, result.nbytes
        with self._lock:
            if storage.version != version or result.nbytes > self.limit:
                return result
            self._drop(key)  # Another thread's, or that of a freed storage with the same id.
            if storage.derived is None:
                storage.derived = {}
            self._entries[key], storage.derived[key] = entry, result
            self._nbytes += entry.nbytes
            while self.nbytes > self.limit:
                self._drop(next(iter(self._entries)))
        return result

    def forget(self, keys: Iterable[Hashable]) -> None:
        with self._lock:
            for key in list(keys):
                self._drop(key)

    def clear(self) -> None:
        self.forget(self._entries)

    def _drop(self, key: Hashable) -> None:
        if entry := self._entries.get(key):
            if storage := entry():
                storage.derived.pop(key, None)
            del self._entries[key]
            self._nbytes -= entry.nbytes


DERIVED = DerivedCache(limit=2 << 30)
