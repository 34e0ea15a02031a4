"""Transformed weights, each kept until its source is written to or freed."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from phisdk.core.locks import fork_safe_lock

if TYPE_CHECKING:
    from phisdk.core.tensor import Tensor


class DerivedCache:
    """Drops the least recently used beyond `limit` bytes, and everything when memory runs out."""

    def __init__(self, limit: int) -> None:
        self.limit, self.nbytes = limit, 0
        self._entries: OrderedDict[Hashable, tuple[Tensor, set[Hashable]]] = OrderedDict()
        self._lock = fork_safe_lock()

    def get(self, source: Tensor, how: Hashable, make: Callable[[Tensor], Tensor]) -> Tensor:
        """`make(source)`, from the cache if `source` has not changed since."""
        storage = source.storage
        if storage.shared:
            return make(source)
        key = (id(storage), source.offset, source.meta, how)
        with self._lock:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
                return entry[0]
        version = storage.version
        result = make(source)
        with self._lock:
            if storage.version != version or key in self._entries or result.nbytes > self.limit:
                return result
            if storage.derived is None:
                storage.derived = set()
                weakref.finalize(storage, self.forget, storage.derived).atexit = False
            storage.derived.add(key)
            self._entries[key] = result, storage.derived
            self.nbytes += result.nbytes
            while self.nbytes > self.limit:
                self._drop(next(iter(self._entries)))
        return result

    def forget(self, keys: set[Hashable]) -> None:
        with self._lock:
            for key in list(keys):
                self._drop(key)

    def clear(self) -> None:
        self.forget(set(self._entries))

    def _drop(self, key: Hashable) -> None:
        if entry := self._entries.pop(key, None):
            entry[1].discard(key)
            self.nbytes -= entry[0].nbytes


DERIVED = DerivedCache(limit=2 << 30)
