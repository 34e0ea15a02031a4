"""Copies of raw bytes between storages, and between tensors and the host."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from phisdk.core.errors import PreconditionError
from phisdk.core.observers import OBSERVERS, Event, report
from phisdk.core.runtime import HOST, Runtime
from phisdk.core.storage import Storage

if TYPE_CHECKING:
    from phisdk.core.tensor import Tensor


def copy_bytes(target: Storage, offset: int, source: Storage, start: int, nbytes: int) -> None:
    """Copy between any two storages: directly if a plugin offers that, else through the host."""
    if not nbytes:
        return
    if source.handle is None or target.handle is None:
        raise PreconditionError("a tensor has no data while it is being traced")
    target.touch()
    to, origin = target.runtime.place, source.runtime.place
    if to is not origin and OBSERVERS.get():
        event = Event("transfer", f"{origin} to {to}", to, nbytes=nbytes, source=origin)
        report(event, _copy, target, offset, source, start, nbytes)
    else:
        _copy(target, offset, source, start, nbytes)


def _copy(target: Storage, offset: int, source: Storage, start: int, nbytes: int) -> None:
    to, origin = target.runtime, source.runtime
    if origin is HOST:
        to.write(target.handle, offset, source.handle[start : start + nbytes])
    elif to is HOST:
        origin.read(source.handle, start, target.handle[offset : offset + nbytes])
    elif not to.copy_directly(target.handle, offset, origin, source.handle, start, nbytes):
        staging = np.empty(nbytes, np.uint8)
        origin.read(source.handle, start, staging)
        to.write(target.handle, offset, staging, owned=True)


def copy_span(target: Tensor, source: Tensor) -> None:
    """Copy every byte from the first element to the last. Both have the same dtype and strides."""
    size = source.meta.dtype.itemsize
    copy_bytes(
        target.storage,
        target.offset * size,
        source.storage,
        source.offset * size,
        source.meta.span * size,
    )


def move(source: Tensor, runtime: Runtime) -> Tensor:
    """A copy of `source` on another device, with the same strides."""
    meta = source.meta.at(runtime.place)
    result = type(source)(meta, runtime.allocate(meta.span * meta.dtype.itemsize))
    copy_span(result, source)
    return result
