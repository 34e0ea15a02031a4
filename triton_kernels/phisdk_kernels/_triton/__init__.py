"""The only package that touches Triton's private interfaces. Tested on 3.6 and the newest."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any

Patch = tuple[Any, str, Any]  # an object, the name of an attribute, its replacement

# The interpreter patches triton.language in place, so nothing may compile or interpret beside it.
LOCK = threading.RLock()
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
_ABSENT = object()


@contextlib.contextmanager
def patched(patches: Sequence[Patch]) -> Iterator[None]:
    """Hold LOCK around this."""
    originals = [vars(on).get(name, _ABSENT) for on, name, _ in patches]
    try:
        for on, name, replacement in patches:
            setattr(on, name, replacement)
        yield
    finally:
        for (on, name, _), original in zip(patches, originals, strict=True):
            if original is not _ABSENT:
                setattr(on, name, original)
            elif name in vars(on):
                delattr(on, name)
