"""Between phi tensors and phisdk tensors, without a copy.

The storage of a phi tensor has one attribute, `held`: the phisdk tensor last seen over it, which
keeps the memory alive, and the torch metadata that it matches. Nothing is kept on a torch tensor,
whose metadata can change unseen.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch

from phisdk.core.dtype import DataType
from phisdk.core.errors import DTypeError, InvalidArgumentError, OutOfRangeError, PreconditionError
from phisdk.core.meta import TensorMeta
from phisdk.core.place import Place
from phisdk.core.shapes import Shape
from phisdk.core.storage import Storage
from phisdk.core.tensor import Tensor
from phisdk.dispatch.discovery import get_backend, get_runtime
from phisdk.torch import _private
from phisdk.torch._capsules import tensor_maker
from phisdk.torch.devices import TYPE, device_of

TORCH_DTYPES: dict[DataType, torch.dtype] = {d: getattr(torch, d.name) for d in DataType}
DATA_TYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}

_CACHE_SIZE = 8192
_move = _private.metadata_kernel(torch.ops.aten.set_.source_Storage_storage_offset)


class OpaqueTensorError(DTypeError):
    """The device holds a tensor's bytes, but no phisdk tensor describes its values."""


def unwrap(tensor: torch.Tensor) -> Tensor:
    """The phisdk tensor over a phi tensor's memory."""
    try:
        signature, held = tensor.untyped_storage().held
    except (AttributeError, NotImplementedError):
        raise _no_memory(tensor) from None
    if tensor.is_neg():
        raise OpaqueTensorError("it is lazily negated")
    if signature == (tensor.shape, tensor.stride(), tensor.dtype, tensor.storage_offset()):
        return held
    return view_of(tensor, held)


def view_of(tensor: torch.Tensor, held: Tensor) -> Tensor:
    """`unwrap`, where the storage holds some other view."""
    signature = shape, strides, dtype, offset = (
        tensor.shape, tensor.stride(), tensor.dtype, tensor.storage_offset(),
    )  # fmt: skip
    meta, storage = meta_for(held.meta.place, dtype, shape, strides), held.storage
    if (offset + meta.span) * dtype.itemsize > storage.nbytes and meta.numel:
        raise OutOfRangeError(f"{meta} lies outside its storage of {storage.nbytes} bytes")
    view = Tensor(meta, storage, offset)
    if not dtype.is_complex:
        tensor.untyped_storage().held = signature, view
    elif tensor.is_conj():
        raise OpaqueTensorError("it is lazily conjugated")
    return view


@lru_cache(_CACHE_SIZE)
def meta_for(place: Place, dtype: torch.dtype, shape: Shape, strides: Shape) -> TensorMeta:
    if not stores(place, dtype):
        raise OpaqueTensorError(f"{place} has no arithmetic for {dtype}")
    return TensorMeta(place, DATA_TYPES[dtype], tuple(shape), strides)


def stores(place: Place, dtype: torch.dtype) -> bool:
    return DATA_TYPES.get(dtype) in get_backend(place).stores(get_runtime(place))


def wrap(tensor: Tensor) -> torch.Tensor:
    """A phi tensor over a phisdk tensor's memory."""
    if tensor.offset:
        whole = over(tensor.storage, TORCH_DTYPES[tensor.dtype], (0,), (1,))
        storage = storage_over(tensor.storage)
        return point_at(whole, storage, tensor.offset, tensor.shape, tensor.strides)
    make, signature = recipe(tensor.meta)
    made = make()
    made.untyped_storage().held = signature, tensor
    return made


@lru_cache(_CACHE_SIZE)
def recipe(meta: TensorMeta) -> tuple[Callable[[], Any], Any]:
    """How to make a phi tensor like `meta`, and the signature by which it is recognised."""
    dtype = TORCH_DTYPES[meta.dtype]
    make = _maker(meta.place, dtype, meta.shape, meta.strides)
    # A complex tensor is looked at afresh each time, since its conjugate has the same signature.
    return make, None if dtype.is_complex else (meta.shape, meta.strides, dtype, 0)


def _maker(place: Place, dtype: torch.dtype, shape: Shape, strides: Shape) -> Callable[[], Any]:
    return tensor_maker(device_of(place).index, dtype, shape, strides)


def over(memory: Storage, dtype: torch.dtype, shape: Shape, strides: Shape) -> torch.Tensor:
    """A phi tensor of any dtype that starts at the first byte of `memory`."""
    made = _maker(memory.runtime.place, dtype, shape, strides)()
    hold(made.untyped_storage(), memory)
    return made


def storage_over(memory: Storage) -> torch.UntypedStorage:
    return over(memory, torch.uint8, (memory.nbytes,), (1,)).untyped_storage()


def hold(storage: torch.UntypedStorage, memory: Storage) -> None:
    storage.held = None, Tensor(TensorMeta(memory.runtime.place, DataType.uint8, (0,)), memory)


def memory_of(storage: torch.UntypedStorage) -> Storage:
    try:
        return storage.held[1].storage
    except AttributeError:
        raise _no_memory(storage) from None


def point_at(
    tensor: torch.Tensor, storage: torch.UntypedStorage, offset: int, shape: Shape, strides: Shape
) -> torch.Tensor:
    """Make `tensor` a view of a storage that is large enough."""
    return _move(tensor, storage, offset, shape, strides)


def _no_memory(value: Any) -> Exception:
    if value.device.type != TYPE:
        return InvalidArgumentError(f"expected a tensor on a {TYPE} device, not on {value.device}")
    return PreconditionError(
        f"this tensor names {value.device} but has no memory there: it was made from a bare "
        "address, or is a fake, sparse or zero tensor"
    )
