"""Allocating, resizing and re-pointing phi storages."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import torch

from phisdk.core.errors import InvalidArgumentError
from phisdk.core.shapes import Shape, contiguous_strides
from phisdk.core.transfer import copy_bytes
from phisdk.torch import _private, host
from phisdk.torch.errors import mixed_devices
from phisdk.torch.tensors import hold, memory_of, point_at, storage_over


def restride(
    tensor: torch.Tensor,
    shape: Shape,
    strides: Shape,
    storage: torch.UntypedStorage | None = None,
    offset: int | None = None,
) -> torch.Tensor:
    """Give `tensor` another geometry, on a storage that grows if it has to."""
    storage = tensor.untyped_storage() if storage is None else storage
    offset = tensor.storage_offset() if offset is None else offset
    if storage.device != tensor.device:
        raise mixed_devices("set_", tensor.device, storage.device)
    if len(shape) != len(strides) or min((offset, *shape, *strides)) < 0:
        raise InvalidArgumentError(
            f"no tensor has sizes {list(shape)}, strides {list(strides)} and offset {offset}"
        )
    span = host.span(shape, strides)
    needed = span and (offset + span) * tensor.itemsize
    if needed > min(storage.nbytes(), _private.StorageBase.nbytes(storage)):
        storage = _grown(storage, needed)
    return point_at(tensor, storage, offset, shape, strides)


def _grown(storage: torch.UntypedStorage, nbytes: int) -> torch.UntypedStorage:
    """PyTorch's own record of a storage's size is fixed, so a larger one joins its family."""
    if nbytes > memory_of(storage).nbytes:
        _reallocate(storage, nbytes)
    grown = storage_over(memory_of(storage))
    grown.family = _family(storage)
    grown.family.add(grown)
    return grown


def _family(storage: torch.UntypedStorage) -> WeakSet[torch.UntypedStorage]:
    """The storages that stand for one block of memory."""
    return vars(storage).setdefault("family", WeakSet([storage]))


def _reallocate(storage: torch.UntypedStorage, nbytes: int) -> None:
    old = memory_of(storage)
    memory = old.runtime.allocate(nbytes)
    copy_bytes(memory, 0, old, 0, min(old.nbytes, nbytes))
    for member in _family(storage):
        hold(member, memory)


def resize_storage(storage: torch.UntypedStorage, nbytes: int) -> torch.UntypedStorage:
    """Frees a storage's memory or gives it back, as sharding does between uses."""
    recorded = _private.StorageBase.nbytes(storage)
    if not 0 <= nbytes <= recorded:
        raise InvalidArgumentError(
            f"this phi storage can hold 0 to {recorded} bytes, not {nbytes}; to grow it, call "
            "resize_ on a tensor"
        )
    _reallocate(storage, nbytes)
    for member in _family(storage):
        member.nbytes = partial(int, nbytes)
    return storage


def strides_for(shape: Sequence[int], memory_format: Any) -> Shape:
    if memory_format in (None, torch.contiguous_format):
        return contiguous_strides(tuple(shape))
    return torch.empty(shape, device="meta", memory_format=memory_format).stride()


def resize_(tensor: torch.Tensor, size: Shape, *, memory_format: Any = None) -> torch.Tensor:
    if tuple(size) == tensor.shape and memory_format is None:
        return tensor
    return restride(tensor, size, strides_for(size, memory_format))


def set_empty(tensor: torch.Tensor) -> torch.Tensor:
    return set_storage(tensor, tensor.new_empty(0).untyped_storage())


def set_storage(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    return restride(tensor, (storage.nbytes() // tensor.itemsize,), (1,), storage, 0)


def set_view(
    tensor: torch.Tensor,
    storage: torch.UntypedStorage,
    offset: int,
    size: Shape,
    stride: Shape = (),
) -> torch.Tensor:
    return restride(tensor, size, stride or strides_for(size, None), storage, offset)


def set_tensor(tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if source.dtype != tensor.dtype:
        raise InvalidArgumentError(f"cannot set a {tensor.dtype} tensor to a {source.dtype} one")
    storage, offset = source.untyped_storage(), source.storage_offset()
    return restride(tensor, source.shape, source.stride(), storage, offset)
