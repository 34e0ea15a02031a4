"""A number that is to be stored in a tensor must fit its dtype, as in PyTorch."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from phisdk.core.dtype import DataType
from phisdk.core.errors import InvalidArgumentError


@functools.cache
def _range(dtype: DataType) -> tuple[float, float]:
    if dtype.is_integer:
        return dtype.limits
    if dtype.numpy.isbuiltin == 1:
        largest = float(np.finfo(dtype.numpy).max)
    else:
        import ml_dtypes

        largest = float(ml_dtypes.finfo(dtype.numpy).max)
    return -largest, largest


def fits(value: Any, dtype: DataType) -> bool:
    """False only for a number that `dtype` cannot hold."""
    if not isinstance(value, (int, float, complex)) or dtype.is_complex or dtype is DataType.bool:
        return True
    low, high = _range(dtype)
    if not low and isinstance(value, int):
        low = -high  # An unsigned dtype takes a negative integer as its two's complement.
    inside = low <= value.real <= high or (dtype.is_float and not math.isfinite(value.real))
    return inside and not value.imag


def fitting(value: Any, dtype: DataType) -> Any:
    """`value`, unless it is a number that `dtype` cannot hold."""
    if not fits(value, dtype):
        raise InvalidArgumentError(f"value cannot be converted to type {dtype} without overflow")
    is_real = not dtype.is_complex and dtype is not DataType.bool
    return value.real if is_real and isinstance(value, (int, complex)) else value


def fitting_arithmetic(value: Any, dtype: DataType) -> Any:
    """For a number that is computed with, which a narrow float never rounds."""
    return fitting(value, dtype.compute)
