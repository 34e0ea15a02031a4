"""Making a phi tensor in one call, by describing it to PyTorch in DLPack's format.

PyTorch allocates nothing for it, and never reads through the address that it is given.
"""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Callable
from typing import Any

import torch

from phisdk.core.errors import DTypeError
from phisdk.core.shapes import Shape
from phisdk.torch import _private

_EXTENSION_DEVICE = 12
_TYPE_CODES = {
    "int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6, "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11, "float8_e5m2": 12, "float8_e5m2fnuz": 13, "float8_e8m0fnu": 14,
}  # fmt: skip

# A DLManagedTensor is an address, these fields, and an offset, a context and a deleter: all null.
_FIELDS = struct.Struct("=iiiBBHQQ")
_SIZE = 8 + _FIELDS.size + 24
_fill = struct.Struct(f"=Q{_FIELDS.size}s").pack_into

_new_capsule = ctypes.pythonapi["PyCapsule_New"]
_new_capsule.restype = ctypes.py_object
_NAME = b"dltensor"

# Libraries tell storages apart by address, so each gets its own, far from the last.
_next_address = itertools.count(1 << 48, (1 << 36) + 256).__next__
_ADDRESS_MASK = (1 << 62) - 1

# PyTorch looks for the deleter when a storage dies, even at exit, so these are never freed.
_calloc = ctypes.pythonapi["PyMem_RawCalloc"]
_calloc.argtypes, _calloc.restype = [ctypes.c_size_t] * 2, ctypes.c_void_p
_IDLE_RECORDS: list[Any] = []


def tensor_maker(index: int, dtype: torch.dtype, shape: Shape, strides: Shape) -> Callable[[], Any]:
    """A function that makes such tensors on `phi:index`, each with a storage of its own."""
    name = str(dtype).removeprefix("torch.")
    code = _TYPE_CODES.get(name, _TYPE_CODES.get(name.rstrip("0123456789")))
    if code is None or (name.rstrip("1234567") in ("int", "uint") and dtype.itemsize == 1):
        raise DTypeError(f"{dtype} tensors cannot live on a phi device")
    numbers = (ctypes.c_int64 * (2 * len(shape) + 1))(*shape, *strides)
    start, rank = ctypes.addressof(numbers), len(shape)
    fields = _FIELDS.pack(
        _EXTENSION_DEVICE, index, rank, code, 8 * dtype.itemsize, 1, start, start + 8 * rank
    )
    from_capsule = _private.from_capsule

    def make(keep_alive: Any = numbers) -> Any:
        try:
            record = _IDLE_RECORDS.pop()
        except IndexError:
            record = (ctypes.c_char * _SIZE).from_address(_calloc(1, _SIZE))
        _fill(record, 0, _next_address() & _ADDRESS_MASK, fields)
        tensor = from_capsule(_new_capsule(record, _NAME, None))
        _IDLE_RECORDS.append(record)
        return tensor

    return make
