"""PyTorch's dtypes, memory formats and argument checks, in the catalogue's terms."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from phisdk import ops
from phisdk.core.dtype import DEFAULTS, DataType, Kind
from phisdk.core.errors import DTypeError
from phisdk.core.layout import DataLayout
from phisdk.core.meta import TensorMeta
from phisdk.core.shapes import Shape, memory_order, strides_in_order, wrap_dim
from phisdk.core.tensor import Tensor
from phisdk.dispatch.config import MODE
from phisdk.ops import _declare
from phisdk.ops._declare import require
from phisdk.torch.aten._table import decline_unless, refuse_unless

Sizes = Sequence[int]
TorchDType = Any

_FORMAT_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


@cache
def data_type(dtype: TorchDType) -> Any:
    """Ours for PyTorch's, and None for None."""
    return dtype and DataType(dtype)


def default_dtype(kind: Kind = Kind.FLOAT) -> DataType:
    """What a Python number of this kind becomes, which follows `torch.set_default_dtype`."""
    real: DataType = data_type(torch.get_default_dtype())
    if kind is Kind.COMPLEX and real is DataType.float64:
        return DataType.complex128
    return real if kind is Kind.FLOAT else DEFAULTS[kind]


def floating(x: Tensor) -> Tensor:
    return x if x.dtype.kind >= Kind.FLOAT else x.astype(default_dtype())


def widened(x: Tensor) -> Tensor:
    """`x` in the dtype that its arithmetic runs in, for a result that must round only once."""
    return x.astype(x.dtype.compute)


def same_dtype(first: Tensor, *others: Tensor | None) -> None:
    for other in others:
        if other is not None and other.meta.dtype is not first.meta.dtype:
            raise DTypeError(
                f"expected tensors of the same dtype, but got {first.dtype} and {other.dtype}"
            )


def floats_only(x: Tensor) -> None:
    """Leave other dtypes to PyTorch, which computes them or says why not."""
    decline_unless(x.meta.dtype.is_float, "the input is not floating point")


def not_bool(dtype: DataType) -> None:
    refuse_unless(dtype is not DataType.bool, "it does not take bool")


def needs_data(reason: str) -> None:
    """For the calls of an op that read data, where its other calls can be traced."""
    decline_unless(not MODE.get().tracing, reason)


def distinct_dims(dims: Sizes, rank: int) -> list[int]:
    wrapped = [wrap_dim(dim, rank) for dim in dims]
    require(len(set(wrapped)) == len(wrapped), f"a dimension appears more than once in {dims}")
    return wrapped


def at_least_1d(x: Tensor) -> Tensor:
    return x if x.ndim else x[None]


def along(x: Tensor, dim: int, rank: int) -> Tensor:
    """A vector, viewed so that it broadcasts along `dim` of a tensor of `rank` dimensions."""
    return x.reshape(x.numel, *(1,) * (rank - 1 - wrap_dim(dim, rank)))


def named_layout(memory_format: Any, rank: int) -> DataLayout | None:
    """None, where the format is to be preserved."""
    if memory_format in _FORMAT_RANKS:
        needed = _FORMAT_RANKS[memory_format]
        require(rank == needed, f"required rank {needed} tensor to use {memory_format}")
        return DataLayout.NHWC
    return DataLayout.NCHW if memory_format is torch.contiguous_format else None


def suggested_layout(x: Tensor) -> DataLayout:
    return _declare.suggested_layout(x.meta)


def empty_strided(shape: Sizes, strides: Sizes, dtype: DataType, place: Any) -> Tensor:
    require(len(shape) == len(strides), f"strides {strides} do not suit shape {shape}")
    span = TensorMeta(place, dtype, tuple(shape), tuple(strides)).span
    return ops.empty((max(span, 0),), dtype, place).as_strided(shape, strides)


def with_strides(x: Tensor, strides: Shape) -> Tensor:
    """A fresh result, in the order in memory that PyTorch gives it."""
    if x.meta.has_strides(strides):
        return x
    return ops.copy_(empty_strided(x.shape, strides, x.dtype, x.place), x)


def ordered_like(x: Tensor, model: Tensor) -> Tensor:
    """A fresh result, with its dimensions in the order in memory of `model`."""
    return with_strides(x, strides_in_order(x.shape, memory_order(model.shape, model.strides)))


def dense_copy(x: Tensor, dtype: DataType | None = None) -> Tensor:
    return ops.copy(x, dtype, None, DataLayout.NCHW)


def finished(x: Tensor, dtype: DataType, layout: DataLayout = DataLayout.NCHW) -> Tensor:
    """A fresh result in its final dtype and layout, copied only if it is not yet."""
    done = x.dtype is dtype and not x.offset and x.meta.has_strides(layout.strides(x.shape))
    return x if done else ops.copy(x, dtype, None, layout)
