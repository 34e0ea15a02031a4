"""A device that has a Triton backend of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from phisdk.dispatch.backend import Backend


@dataclass(frozen=True)
class TritonTarget:
    """One device, as far as the sizes of tiles care. The defaults suit a small GPU."""

    processors: int = 32
    """How many programs run at once, when each fills a multiprocessor."""
    warp_size: int = 32
    shared_bytes: int = 64 << 10
    """How much shared memory one program may use."""


@dataclass(frozen=True)
class TritonDialect:
    """Gives a backend every generated and written kernel, through Triton's active driver.

    `address(device, handle)` is the integer that the driver's launcher takes for a pointer. An
    `ArrayDevice` needs none, since its arrays have `data_ptr()`. `select(device)`, if given, makes
    the device the driver's current one, and is called before each launch.
    """

    address: Callable[[Any, Any], int] | None = None
    target: Callable[[Any], TritonTarget] = lambda device: TritonTarget()
    select: Callable[[Any], None] | None = None
    machine: Callable[[Any], Any] | None = None
    """Returns a device's `phisdk_kernels.Machine`, in place of `target` and `select`."""

    def register(self, backend: Backend) -> None:
        from phisdk.dialects.triton_kernels import register

        register(self, backend)
