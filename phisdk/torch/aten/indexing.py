"""Reading at positions that tensors give."""

from __future__ import annotations

from collections.abc import Sequence

from phisdk import ops
from phisdk.core.dtype import DataType
from phisdk.core.errors import DTypeError
from phisdk.core.shapes import broadcast_shapes
from phisdk.core.tensor import Tensor
from phisdk.ops._declare import require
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


@lowers("masked_select", reads_data=True)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    require(mask.dtype is DataType.bool, f"masked_select expects a bool mask, not {mask.dtype}")
    shape = broadcast_shapes(x.shape, mask.shape, (1,))
    return ops.index(x.expand(shape), [mask.expand(shape)])


@lowers("take")
def take(x: Tensor, index: Tensor) -> Tensor:
    require(index.dtype is DataType.int64, f"take expects an int64 index, not {index.dtype}")
    return ops.index(x.reshape(-1), [index])


@lowers("repeat_interleave.Tensor", reads_data=True)
def repeat_interleave(counts: Tensor, *, output_size: int | None = None) -> Tensor:
    require(counts.ndim == 1, "repeat_interleave only accepts a vector of repeats")
    if not checked(counts).numel:
        return ops.copy(counts)
    ends = ops.cumsum(counts, 0)
    total, least = ops.stack([ends[-1], ops.amin(counts)]).tolist()
    require(least >= 0, "repeats can not be negative")
    require(
        output_size in (None, total), f"output_size is {output_size}, but the repeats make {total}"
    )
    # Each position's owner is the number of runs that end at or before it.
    steps = ops.zeros(total + 1, DataType.int64, counts.place)
    ops.scatter_(steps, 0, ends, ops.ones_like(ends), True)
    return ops.cumsum(steps[:-1], 0).astype(counts.dtype)
