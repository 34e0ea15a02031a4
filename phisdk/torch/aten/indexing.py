"""Reading at positions that tensors give."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from phisdk import ops
from phisdk.core.dtype import DataType
from phisdk.core.errors import DTypeError
from phisdk.core.tensor import Tensor
from phisdk.torch.aten._arguments import needs_data
from phisdk.torch.aten._table import lowers

Indices = Sequence[Tensor | None]

lowers("nonzero", reads_data=True)(ops.nonzero)


def checked(index: Tensor) -> Tensor:
    if index.meta.dtype not in (DataType.int64, DataType.int32):
        if index.numel:
            raise DTypeError(f"expected an index of dtype int64 or int32, not {index.dtype}")
        return index.astype(DataType.int64)
    return index


def masks_among(indices: Indices) -> list[Tensor]:
    return [i for i in indices if i is not None and i.dtype in (DataType.bool, DataType.uint8)]


@lowers("index.Tensor _unsafe_index.Tensor")
def index(x: Tensor, indices: Indices) -> Tensor:
    if masks_among(indices):
        needs_data("a mask decides the shape")
    return ops.index(x, indices)


@lowers("gather")
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    return ops.gather(x, dim, checked(index))


@lowers("index_select")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return ops.index_select(x, dim, checked(index))


@lowers("embedding")
def embedding(weight: Tensor, index: Tensor, *for_backward: Any) -> Tensor:
    return ops.embedding(checked(index), weight)
