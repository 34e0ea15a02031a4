"""Allocating, resizing and re-pointing phi storages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from phisdk.core.errors import InvalidArgumentError
from phisdk.core.shapes import Shape, contiguous_strides
from phisdk.core.transfer import copy_bytes
from phisdk.torch import _private, host
from phisdk.torch.errors import mixed_devices
from phisdk.torch.tensors import hold, memory_of, point_at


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
    if needed > storage.nbytes():
        resize_storage(storage, needed)
    return point_at(tensor, storage, offset, shape, strides)


def resize_storage(storage: torch.UntypedStorage, nbytes: int) -> torch.UntypedStorage:
    """Every tensor over `storage` follows it to its new memory."""
    if nbytes < 0:
        raise InvalidArgumentError(f"a storage cannot hold {nbytes} bytes")
    old = memory_of(storage)
    memory = old.runtime.allocate(nbytes)
    copy_bytes(memory, 0, old, 0, min(old.nbytes, nbytes))
    hold(storage, memory)
    _private.set_storage_size(storage, nbytes)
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
