"""CPU torch tensors and phisdk tensors on `cpu` that share memory."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
import torch

from phisdk.core.meta import TensorMeta
from phisdk.core.place import CPU
from phisdk.core.runtime import HOST
from phisdk.core.shapes import Shape
from phisdk.core.storage import Storage
from phisdk.core.tensor import Tensor
from phisdk.torch.tensors import DATA_TYPES, OpaqueTensorError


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


def borrow_memory(tensor: torch.Tensor) -> Storage:
    """The bytes of a CPU tensor, from its first element to its last, for the length of a call."""
    start, end = byte_range(tensor)
    storage = tensor.untyped_storage()
    if end > max(start, storage.nbytes()):
        raise RuntimeError(f"a tensor lies outside its storage of {storage.nbytes()} bytes")
    handle = np.asarray(_Bytes(storage, tensor.data_ptr(), end - start))
    return Storage(HOST, handle, end - start, shared=True)


def borrow(tensor: torch.Tensor) -> Tensor:
    """A phisdk tensor over a CPU tensor's memory, for the length of a call."""
    dtype = DATA_TYPES.get(tensor.dtype)
    if dtype is None or tensor.is_conj() or tensor.is_neg():
        raise OpaqueTensorError(f"no kernel reads this {tensor.dtype} tensor as it is")
    meta = TensorMeta(CPU, dtype, tuple(tensor.shape), tensor.stride())
    return Tensor(meta, borrow_memory(tensor))
