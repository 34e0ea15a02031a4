"""Writing at positions that tensors give."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from phisdk import ops
from phisdk.core.dtype import DataType
from phisdk.core.errors import OutOfRangeError
from phisdk.core.shapes import broadcast_shapes, wrap_dim
from phisdk.core.tensor import Tensor
from phisdk.ops import scalar as s
from phisdk.ops._declare import require
from phisdk.ops._overflow import fitting, fitting_arithmetic
from phisdk.ops.scalar import Expr
from phisdk.torch.aten._arguments import (
    along,
    at_least_1d,
    dense_copy,
    needs_data,
    same_dtype,
    widened,
)
from phisdk.torch.aten._scans import scan
from phisdk.torch.aten._table import Lowering, decline_unless, lowers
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
    if is_tensor:
        require(values.ndim <= _selected_rank(x, indices), f"{values.meta} has too many dimensions")
    return ops.index_put_(x, indices, values, accumulate)


def _selected_rank(x: Tensor, indices: Indices) -> int:
    ranks = [
        (index.ndim, 1) if masks_among([index]) else (1, index.ndim)
        for index in indices
        if index is not None
    ]
    return x.ndim - sum(taken for taken, _ in ranks) + max((made for _, made in ranks), default=0)


def as_source(x: Tensor, index: Tensor, source: Any) -> Tensor:
    if isinstance(source, Tensor):
        return source
    return ops.full((), source, x.dtype, x.place).expand(index.shape)


@updates("scatter_.src scatter_.value")
def scatter_(x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    return ops.scatter_(x, dim, checked(index), as_source(x, index, source))


@updates("scatter_add_")
def scatter_add_(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return ops.scatter_(x, dim, checked(index), source, True)


def _same_rank(x: Tensor, source: Tensor) -> None:
    require(x.ndim == source.ndim, f"a source of {source.meta} does not suit {x.meta}")


@updates("index_add_")
def index_add_(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    _same_rank(x, source)
    alpha = fitting_arithmetic(alpha, x.dtype)
    source = source if alpha == 1 else ops.mul(source, alpha).astype(source.dtype)
    return ops.index_add_(x, dim, checked(index), source)


@updates("index_copy_")
def index_copy_(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    require(index.dtype is DataType.int64, f"index_copy expects an int64 index, not {index.dtype}")
    return ops.index_copy_(x, dim, index, source)


@updates("index_fill_.int_Scalar index_fill_.int_Tensor", ops.copy)
def index_fill_(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    if index.dtype is not DataType.int64:
        raise OutOfRangeError(f"index_fill expects an int64 index, not {index.dtype}")
    require(index.ndim <= 1, f"the index must be a vector, not {index.meta}")
    require(not getattr(value, "ndim", 0), "index_fill only supports a 0-dimensional value")
    target = at_least_1d(x)
    ops.index_put_(target, [*[None] * wrap_dim(dim, x.ndim), index], fitting(value, x.dtype))
    return x


@updates("put_", ops.copy)
def put_(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    require(index.dtype is DataType.int64, f"put expects an int64 index, not {index.dtype}")
    same_dtype(x, source)
    if source.numel != index.numel:
        raise OutOfRangeError(f"{index.numel} positions cannot take {source.numel} values")
    flat = x.reshape(-1)
    ops.index_put_(flat, [index.reshape(-1)], source.reshape(-1), accumulate)
    return x if flat.storage is x.storage else ops.copy_(x, flat.view(x.shape))


def _rank_among_chosen(mask: Expr, count: Expr) -> Expr:
    return s.where(mask, count - 1, 0)


@lowers("masked_scatter_")
def masked_scatter_(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    same_dtype(x, source)
    require(mask.dtype is DataType.bool, f"masked_scatter expects a bool mask, not {mask.dtype}")
    flat = mask.expand(x.shape).reshape(-1)
    if not source.numel:
        ops.assert_all(~flat, "Number of elements of source < number of ones in mask")
        return x
    ranks = ops.fused(_rank_among_chosen, flat, ops.cumsum(flat, 0))
    return ops.where(mask, ops.index_select(source.reshape(-1), 0, ranks).view(x.shape), x, out=x)


@lowers("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    return masked_scatter_(
        dense_copy(x.expand(broadcast_shapes(x.shape, mask.shape))), mask, source
    )


def tally(index: Tensor, length: int) -> Tensor:
    """How often each of `length` positions occurs in `index`."""
    counts, flat = ops.zeros(length, DataType.int64, index.place), index.reshape(-1)
    return ops.scatter_(counts, 0, flat, as_source(counts, flat, 1), True)


def _within_runs(combine: Any, first: Expr, x: Expr, second: Expr, y: Expr) -> tuple[Expr, Expr]:
    return second, s.where(first.eq(second), combine(x, y), y).to(y.dtype)


_COMBINE = {"prod": operator.mul, "amax": s.maximum, "amin": s.minimum}
_SCANS = {name: partial(_within_runs, combine) for name, combine in _COMBINE.items()}
_UPDATES = {"prod": ops.mul, "amax": ops.maximum, "amin": ops.minimum}


def _scatter_combined(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str) -> None:
    """Sorting brings equal positions together, and a scan leaves each run's total at its end."""
    source = source[tuple(map(slice, index.shape))]
    positions, order = ops.sort(index.movedim(dim, -1), -1)
    values = widened(ops.gather(source.movedim(dim, -1), -1, order))
    _, totals = scan(_SCANS[reduce], positions, values)
    target = x.movedim(dim, -1)[tuple(map(slice, positions.shape[:-1]))]
    totals = _UPDATES[reduce](ops.gather(target, -1, positions), totals).astype(x.dtype)
    # Every other element of a run goes to one more slot, which is then dropped.
    is_last = positions != ops.pad(positions, (-1, 1), -1)
    padded = ops.pad(target, (0, 1))
    ops.scatter_(padded, -1, ops.where(is_last, positions, target.shape[-1]), totals)
    ops.copy_(target, padded[..., :-1])


@updates("scatter_reduce_.two")
def scatter_reduce_(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    require(reduce in ("sum", "mean", *_COMBINE), f"unknown reduction {reduce!r}")
    decline_unless(
        not x.dtype.is_complex and x.dtype is not DataType.bool, f"the input is {x.dtype}"
    )
    ops.scatter_.op.declaration(x.meta, wrap_dim(dim, x.ndim), checked(index).meta, source.meta)
    if not index.numel:
        return x
    target, index, source = map(at_least_1d, (x, index, source))
    if not include_self:
        low, high = x.dtype.limits
        scatter_(target, dim, index, {"prod": 1, "amax": low, "amin": high}.get(reduce, 0))
    if reduce in _COMBINE:
        _scatter_combined(target, dim, index, source, reduce)
        return x
    ops.scatter_(target, dim, index, source, True)
    if reduce == "mean":
        counts = ops.full(target.shape, int(include_self), DataType.int64, x.place)
        ops.scatter_(counts, dim, index, as_source(counts, index, 1), True)
        (ops.div if x.dtype.is_float else ops.floor_divide)(
            target, ops.clamp(counts, 1), out=target
        )
    return x


@updates("scatter_.reduce scatter_.value_reduce")
def scatter_with_(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str) -> Tensor:
    require(reduce in ("add", "multiply"), "reduce argument must be either add or multiply.")
    reduction = "sum" if reduce == "add" else "prod"
    return scatter_reduce_(x, dim, index, as_source(x, index, source), reduction)


@updates("index_reduce_")
def index_reduce_(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    _same_rank(x, source)
    target, source, dim = at_least_1d(x), at_least_1d(source), wrap_dim(dim, x.ndim)
    expected = (*target.shape[:dim], index.numel, *target.shape[dim + 1 :])
    require(index.ndim <= 1 and source.shape == expected, f"expected a source of shape {expected}")
    require(reduce != "sum", "reduce argument must be either prod, mean, amax or amin")
    spread = along(index, dim, source.ndim).expand(expected)
    return scatter_reduce_(x, dim, spread, source, reduce, include_self=include_self)
