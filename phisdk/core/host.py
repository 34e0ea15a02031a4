"""NumPy arrays as tensors on `cpu`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from phisdk.core.dtype import DataType
from phisdk.core.meta import TensorMeta
from phisdk.core.place import CPU
from phisdk.core.runtime import HOST
from phisdk.core.storage import Storage
from phisdk.core.tensor import Tensor


def can_share(array: NDArray[Any]) -> bool:
    """Whether a tensor can describe this memory as it is."""
    size = array.itemsize
    return (
        array.dtype.isnative
        and array.flags.aligned
        and all(stride >= 0 and stride % size == 0 for stride in array.strides)
    )


def borrow(array: NDArray[Any]) -> Tensor:
    """A tensor over `array`, or over a copy if it is reversed, byte-swapped or unaligned."""
    dtype = DataType(array.dtype)
    if not can_share(array):
        array = np.array(array, dtype.numpy, order="C")
    size = dtype.itemsize
    meta = TensorMeta(CPU, dtype, array.shape, tuple(stride // size for stride in array.strides))
    if meta.is_dense:
        flat = array.ravel("K")
    else:
        # as_strided goes through the array interface, which cannot name bfloat16 or float8.
        flat = as_strided(array.view(f"V{size}"), (meta.span,), (size,))
    return Tensor(meta, Storage(HOST, flat.view(np.uint8), meta.span * size, shared=True))


def host_number(value: complex, dtype: DataType) -> NDArray[Any]:
    """A Python number as a 0-d array, cast as a tensor's element would be."""
    if isinstance(value, complex) and not dtype.is_complex:
        value = value.real if dtype is not DataType.bool else bool(value)
    with np.errstate(all="ignore"):
        return np.array(value, np.int64 if type(value) is int else None).astype(dtype.numpy)
