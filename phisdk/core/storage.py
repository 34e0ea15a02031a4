"""A block of device memory, shared by every view of it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from phisdk.core.derived import DERIVED

if TYPE_CHECKING:
    from phisdk.core.layout import BlockedFormat
    from phisdk.core.runtime import Runtime


class Storage:
    """An opaque handle on a device, its size, and a version that every write advances."""

    __slots__ = (
        "__weakref__",
        "derived",
        "format",
        "handle",
        "nbytes",
        "runtime",
        "shared",
        "version",
    )

    def __init__(self, runtime: Runtime, handle: Any, nbytes: int, shared: bool = False) -> None:
        self.runtime, self.handle, self.nbytes = runtime, handle, nbytes
        self.version = 0
        self.shared = shared
        """Whether code outside phisdk can write here, so that `version` proves nothing."""
        self.format: BlockedFormat | None = None
        self.derived: Any = None
        """None, or the transformed copies that `DERIVED` keeps, by key."""

    def touch(self) -> None:
        """Call before every write."""
        if self.runtime.lost:
            self.runtime.check()
        self.version += 1
        if self.derived:
            DERIVED.forget(self.derived)


class PooledStorage(Storage):
    """Storage that returns to the caching allocator with its last view."""

    __slots__ = ("token",)
    token: object
