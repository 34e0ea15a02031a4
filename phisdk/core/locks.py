"""A lock that a forked child can take even if another thread held it at the fork."""

from __future__ import annotations

import os
from threading import RLock
from weakref import WeakSet

_LOCKS: WeakSet[RLock] = WeakSet()


def fork_safe_lock() -> RLock:
    """A re-entrant lock, since finalisers can run while it is held."""
    lock = RLock()
    _LOCKS.add(lock)
    return lock


def _release_in_child() -> None:
    for lock in _LOCKS:
        lock._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)
