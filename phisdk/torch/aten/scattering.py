"""Writing at positions that tensors give."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from phisdk import ops
from phisdk.core.dtype import DataType
from phisdk.core.tensor import Tensor
from phisdk.torch.aten._arguments import dense_copy, fitting, needs_data, same_dtype
from phisdk.torch.aten._table import Lowering, lowers
from phisdk.torch.aten.indexing import Indices, checked, masks_among


def updates(names: str, copy: Callable[[Tensor], Tensor] = dense_copy) -> Any:
    """Register an in-place lowering, and its functional form, which updates a copy."""

    def register(update: Lowering) -> Lowering:
        functional = " ".join(name.replace("_.", ".").removesuffix("_") for name in names.split())
        lowers(functional)(lambda x, *args, **options: update(copy(x), *args, **options))
        return lowers(names)(update)

    return register


@lowers("_unsafe_index_put")
def unsafe_index_put(x: Tensor, *args: Any) -> Tensor:
    return index_put_(ops.copy(x), *args)


@updates("index_put_ _index_put_impl_", ops.copy)
def index_put_(
    x: Tensor, indices: Indices, values: Any, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    is_tensor = isinstance(values, Tensor)
    same_dtype(x, values if is_tensor else None)
    if masks := masks_among(indices):
        mask, lead = masks[0], len(indices) - 1
        alone = all(index is None for index in indices[:-1])
        fits = x.shape[lead : lead + mask.ndim] == mask.shape
        if alone and fits and not accumulate and (not is_tensor or values.numel == 1):
            mask = mask.view(*mask.shape, *(1,) * (x.ndim - lead - mask.ndim)).astype(DataType.bool)
            if is_tensor:
                return ops.where(mask, values.reshape(()), x, out=x)
            return ops.masked_fill(x, mask, values, out=x)
        needs_data("a mask decides how many values are written")
    return ops.index_put_(x, indices, values, accumulate)


def as_source(x: Tensor, index: Tensor, source: Any) -> Tensor:
    if isinstance(source, Tensor):
        return source
    return ops.full((), fitting(source, x.dtype), x.dtype, x.place).expand(index.shape)


@updates("scatter_.src scatter_.value")
def scatter_(x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    return ops.scatter_(x, dim, checked(index), as_source(x, index, source))


@updates("scatter_add_")
def scatter_add_(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return ops.scatter_(x, dim, checked(index), source, True)


@updates("index_add_")
def index_add_(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    source = source if alpha == 1 else ops.mul(source, alpha).astype(source.dtype)
    return ops.index_add_(x, dim, checked(index), source)


@updates("index_copy_")
def index_copy_(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return ops.index_copy_(x, dim, checked(index), source)
