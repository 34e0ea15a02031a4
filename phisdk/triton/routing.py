"""Which driver a thread uses, in a process where a GPU has one too."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Routing(threading.local):
    is_ours = False


ROUTING = _Routing()


@contextmanager
def routed(is_ours: bool) -> Iterator[None]:
    before, ROUTING.is_ours = ROUTING.is_ours, is_ours
    try:
        yield
    finally:
        ROUTING.is_ours = before
