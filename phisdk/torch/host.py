"""CPU torch tensors and phisdk tensors on `cpu` that share memory."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
import torch

from phisdk.core.errors import OutOfRangeError
from phisdk.core.place import CPU
from phisdk.core.runtime import HOST
from phisdk.core.shapes import Shape
from phisdk.core.storage import Storage
from phisdk.core.tensor import Tensor
from phisdk.torch.tensors import OpaqueTensorError, meta_for


def span(shape: Shape, strides: Shape) -> int:
    """Elements from the first to the last one addressed."""
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


def byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    """Where a tensor starts and ends in its storage."""
    start = tensor.storage_offset() * tensor.itemsize
    return start, start + span(tensor.shape, tensor.stride()) * tensor.itemsize


class _Bytes:
    """Shows NumPy part of a storage. `Tensor.numpy` would stop that storage from ever resizing."""

    def __init__(self, storage: torch.UntypedStorage, address: int, nbytes: int) -> None:
        self.storage = storage
        self.__array_interface__: dict[str, Any] = {
            "data": (address or ctypes.addressof(_NOWHERE), False),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }


_NOWHERE = ctypes.c_int64()


def borrow_memory(tensor: torch.Tensor, nbytes: int | None = None) -> Storage:
    """The bytes of a CPU tensor, from its first element to its last, for the length of a call."""
    if nbytes is None:
        nbytes = span(tensor.shape, tensor.stride()) * tensor.itemsize
    storage = tensor.untyped_storage()
    if nbytes and tensor.storage_offset() * tensor.itemsize + nbytes > storage.nbytes():
        raise OutOfRangeError(f"a tensor lies outside its storage of {storage.nbytes()} bytes")
    return Storage(
        HOST, np.asarray(_Bytes(storage, tensor.data_ptr(), nbytes)), nbytes, shared=True
    )


def borrow(tensor: torch.Tensor) -> Tensor:
    """A phisdk tensor over a CPU tensor's memory, for the length of a call."""
    if tensor.is_conj() or tensor.is_neg():
        raise OpaqueTensorError("it is lazily conjugated or negated")
    meta = meta_for(CPU, tensor.dtype, tensor.shape, tensor.stride())
    return Tensor(meta, borrow_memory(tensor, meta.span * tensor.itemsize))
