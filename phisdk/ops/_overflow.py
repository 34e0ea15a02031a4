"""A number that is to be stored in a tensor must fit its dtype, as in PyTorch."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from phisdk.core.dtype import DataType
from phisdk.core.errors import InvalidArgumentError
from phisdk.core.tensor import Tensor

_F = TypeVar("_F", bound=Callable[..., Any])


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


def fitting(value: Any, dtype: DataType) -> Any:
    """`value`, unless it is a number that `dtype` cannot hold."""
    if not isinstance(value, (int, float, complex)) or dtype.is_complex or dtype is DataType.bool:
        return value
    low, high = _range(dtype)
    if not low and isinstance(value, int):
        low = -high  # An unsigned dtype takes a negative integer as its two's complement.
    fits = low <= value.real <= high or (dtype.is_float and not math.isfinite(value.real))
    if not fits or value.imag:
        raise InvalidArgumentError(f"value cannot be converted to type {dtype} without overflow")
    return value.real


def stores_value(function: _F) -> _F:
    """Check the `value` of an op on every call, since its plan serves any number."""
    position = list(inspect.signature(function).parameters).index("value")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        value = args[position] if len(args) > position else kwargs.get("value")
        if args and isinstance(args[0], Tensor):
            fitting(value, args[0].meta.dtype)
            return function(*args, **kwargs)
        result = function(*args, **kwargs)
        fitting(value, result.dtype)
        return result

    return cast(_F, call)
