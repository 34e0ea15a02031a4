"""Sums, extremes, moments and norms."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from phisdk import ops
from phisdk.core.dtype import DataType, Kind, promote_types
from phisdk.core.shapes import wrap_dim
from phisdk.core.tensor import Tensor
from phisdk.ops._declare import require
from phisdk.ops._overflow import fitting_arithmetic
from phisdk.torch.aten._arguments import data_type, floating, floats_only
from phisdk.torch.aten._table import decline_unless, lowers


def _accumulating(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def lowering(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
        return function(x, dim, keepdim, dtype=dtype and data_type(dtype))

    return lowering


total = lowers("sum sum.dim_IntList")(_accumulating(ops.sum))
lowers("prod prod.dim_int")(_accumulating(ops.prod))
lowers("mean mean.dim")(_accumulating(ops.mean))


@lowers("nansum")
def nansum(x: Tensor, *where: Any, dtype: Any = None) -> Tensor:
    return total(ops.masked_fill(x, ops.isnan(x), 0), *where, dtype=dtype)


def _extreme(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def lowering(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        return function(x, dim, keepdim)

    return lowering


lowers("amax max")(_extreme(ops.amax))
lowers("amin min")(_extreme(ops.amin))
lowers("max.dim")(ops.max)
lowers("min.dim")(ops.min)


def _position(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def lowering(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        require(x.dtype is not DataType.bool, f"{function.__name__} does not support bool input")
        return function(x, dim, keepdim)

    return lowering


lowers("argmax")(_position(ops.argmax))
lowers("argmin")(_position(ops.argmin))


@lowers("aminmax")
def aminmax(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return ops.amin(x, dim, keepdim), ops.amax(x, dim, keepdim)


def _logical(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def lowering(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        # Here alone, an empty list of dimensions reduces none.
        found = ops.ne(x, 0) if dim in ([], ()) else function(x, dim, keepdim)
        return found.astype(DataType.uint8) if x.dtype is DataType.uint8 else found

    return lowering


lowers("any any.dim any.dims _is_any_true")(_logical(ops.any))
lowers("all all.dim all.dims _is_all_true")(_logical(ops.all))


@lowers("count_nonzero count_nonzero.dim_IntList")
def count_nonzero(x: Tensor, dim: Any = None) -> Tensor:
    return ops.sum(x.astype(DataType.bool), dim)


def _moment(function: Callable[..., Any]) -> Callable[..., Any]:
    def lowering(
        x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
    ) -> Any:
        floats_only(x)
        return function(x, dim, keepdim, 1 if correction is None else correction)

    return lowering


lowers("var.correction")(_moment(ops.var))
lowers("std.correction")(_moment(ops.std))
lowers("var_mean.correction")(_moment(ops.var_mean))
lowers("std_mean.correction")(_moment(lambda *args: (ops.std(*args), ops.mean(*args[:3]))))


@lowers("logsumexp")
def logsumexp(x: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    decline_unless(not x.dtype.is_complex, "the input is complex")
    return ops.logsumexp(floating(x), dim, keepdim)


@lowers("linalg_vector_norm norm.Scalar norm.ScalarOpt_dim")
@lowers("norm.ScalarOpt_dtype norm.ScalarOpt_dim_dtype")
def vector_norm(
    x: Tensor, order: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    order, wanted = 2 if order is None else order, data_type(dtype) or x.dtype
    widens = x.dtype.kind is wanted.kind and promote_types(x.dtype, wanted) is wanted
    decline_unless(widens and wanted.kind >= Kind.FLOAT, f"{x.dtype} does not widen to {wanted}")
    fitting_arithmetic(order, wanted)
    if not x.numel and (order < 0 or order == math.inf):
        sizes = [x.shape[wrap_dim(d, x.ndim)] for d in dim] if dim else [0]
        require(all(sizes), f"the {order} norm of an empty dimension has no identity")
    return ops.vector_norm(x.astype(wanted), order, dim, keepdim)
