"""The bound on plans, which live in one dictionary for each op, and when they go stale."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from phisdk.core.locks import fork_safe_lock

MAX_PLANS = 8192

# First in, first out: tracking use would slow the warm path, and a hot plan is soon remade.
_ORDER: deque[tuple[dict[Any, Any], Any]] = deque()
_LOCK = fork_safe_lock()
_epoch = 0


def registry_epoch() -> int:
    """Advances whenever plans are forgotten. What holds kernels outside a plan compares it."""
    return _epoch


def remember(plans: dict[Any, Any], key: Any, plan: Callable[..., Any]) -> None:
    with _LOCK:
        if key not in plans:
            _ORDER.append((plans, key))
            plans[key] = plan
            _trim(MAX_PLANS)


def forget_plans() -> None:
    """Call when a kernel is registered or a backend removed, which may change any selection."""
    global _epoch
    with _LOCK:
        _epoch += 1
        _trim(0)


def _trim(limit: int) -> None:
    while len(_ORDER) > limit:
        plans, key = _ORDER.popleft()
        plans.pop(key, None)
