"""Poison in fresh memory and guard bytes after it, on any device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from phisdk.core.device import Bytes
from phisdk.core.runtime import Runtime
from phisdk.core.storage import Storage
from phisdk.dispatch.config import using
from phisdk.dispatch.plan_cache import forget_plans

POISON = 0xFF
"""NaN in every float type, and -1 in the signed integers."""
GUARD = 0x7B
"""A large number in every type."""
MARGIN = 256

_WATCHED: ContextVar[list[Storage] | None] = ContextVar("phisdk.testing.watched", default=None)


def download(storage: Storage, start: int, nbytes: int) -> Bytes:
    host = np.empty(nbytes, np.uint8)
    storage.runtime.read(storage.handle, start, host)
    return host


@contextmanager
def guarding(runtime: Runtime) -> Iterator[None]:
    """Let `watching` see the device's allocations. Nested uses cost nothing.

    An `ArrayDevice` allocates through its library, so only its `out=` cases have guard bytes.
    """
    if runtime.arrays or "allocate" in vars(runtime):
        yield
        return
    plain = runtime.allocate

    def allocate(nbytes: int) -> Storage:
        watched = _WATCHED.get()
        if watched is None:
            return plain(nbytes)
        storage, image = plain(nbytes + MARGIN), np.full(nbytes + MARGIN, POISON, np.uint8)
        image[nbytes:] = GUARD
        runtime.write(storage.handle, 0, image, owned=True)
        storage.nbytes = nbytes
        watched.append(storage)
        return storage

    # Plans hold the method that they found when they were made.
    vars(runtime)["allocate"] = allocate
    forget_plans()
    try:
        yield
    finally:
        del vars(runtime)["allocate"]
        forget_plans()


@contextmanager
def watching() -> Iterator[list[Storage]]:
    """Poison and guard every allocation made inside the block, and list them."""
    watched: list[Storage] = []
    with using(_WATCHED, watched):
        yield watched


def overrun(watched: list[Storage]) -> str:
    """The first write past the end of a watched allocation; empty if there was none."""
    for storage in watched:
        if (stray := np.flatnonzero(download(storage, storage.nbytes, MARGIN) != GUARD)).size:
            return f"a kernel wrote up to {stray[-1] + 1} bytes past a {storage.nbytes}-byte output"
    return ""
