"""A lock that a forked child can take even if another thread held it at the fork."""

from __future__ import annotations

import itertools
import os
from threading import RLock

from phisdk.core.weak import WeakValues

_LOCKS: WeakValues[RLock] = WeakValues()
_NUMBERS = itertools.count()


def fork_safe_lock() -> RLock:
    """A re-entrant lock, since finalisers can run while it is held."""
    return _LOCKS.setdefault(next(_NUMBERS), RLock())


def _release_in_child() -> None:
    for lock in _LOCKS.values():
        lock._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)
