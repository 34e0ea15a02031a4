"""Scans, sorts and what follows from a sort."""

from __future__ import annotations

from functools import partial
from typing import Any

from phisdk import ops
from phisdk.core.dtype import DataType
from phisdk.core.shapes import wrap_dim
from phisdk.core.tensor import Tensor
from phisdk.ops import scalar as s
from phisdk.ops._declare import require
from phisdk.ops.scalar import Expr
from phisdk.torch.aten._arguments import (
    at_least_1d,
    data_type,
    dense_copy,
    finished,
    floats_only,
    not_bool,
    widened,
    with_strides,
)
from phisdk.torch.aten._scans import scan
from phisdk.torch.aten._table import decline_unless, lowers


@lowers("cumsum")
def cumsum(x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    not_bool(data_type(dtype))
    return ops.cumsum(x, dim, dtype=data_type(dtype))


@lowers("cumprod")
def cumprod(x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    not_bool(data_type(dtype))
    return ops.cumprod(x, dim, dtype=data_type(dtype))


@lowers("sort sort.stable")
def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Any:
    found = ops.sort(x, dim, descending)
    return tuple(with_strides(t, x.strides) for t in found) if x.meta.is_dense else found


@lowers("topk")
def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    not_bool(x.dtype)
    return tuple(t.contiguous() for t in ops.topk(x, k, dim, largest))


def _rows(x: Tensor, dim: int) -> Tensor:
    return at_least_1d(x).movedim(wrap_dim(dim, x.ndim), -1)


def _restored(rows: Tensor, x: Tensor, dim: int, dtype: DataType) -> Tensor:
    return finished(rows.movedim(-1, dim).reshape(x.shape), dtype)


def _keep_later(wins: Any, x: Expr, at_x: Expr, y: Expr, at_y: Expr) -> tuple[Expr, Expr]:
    later = s.isnan(y) | wins(y, x)
    return s.where(later, y, x).to(x.dtype), s.where(later, at_y, at_x)


def _running_extreme(combine: Any, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    decline_unless(not x.dtype.is_complex, "the input is complex")
    rows = _rows(x, dim)
    values, positions = scan(combine, rows, ops.iota(rows.shape[-1], x.place).expand(rows.shape))
    return _restored(values, x, dim, x.dtype), _restored(positions, x, dim, positions.dtype)


lowers("cummax")(partial(_running_extreme, partial(_keep_later, lambda y, x: y >= x)))
lowers("cummin")(partial(_running_extreme, partial(_keep_later, lambda y, x: y <= x)))


@lowers("logcumsumexp _logcumsumexp")
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    floats_only(x)
    return _restored(scan(s.logaddexp, widened(_rows(x, dim)))[0], x, dim, x.dtype)


def _ranked(x: Tensor, dim: int, keepdim: bool, rank: Any) -> tuple[Tensor, ...]:
    """The value and position that `rank(sorted rows)` picks from each row."""
    decline_unless(x.numel and not x.dtype.is_complex, "the input is empty or has no order")
    values, order = ops.sort(_rows(x, dim), -1)
    picked = (ops.gather(t, -1, rank(values)).movedim(-1, dim) for t in (values, order))
    return tuple(dense_copy(t if keepdim and x.ndim else t.squeeze(dim)) for t in picked)


@lowers("kthvalue")
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    not_bool(x.dtype)
    require(
        1 <= k <= _rows(x, dim).shape[-1], f"selected number k out of range for dimension {dim}"
    )
    return _ranked(x, dim, keepdim, lambda rows: ops.full_like(rows[..., :1], k - 1, "int64"))


def _middle(skips_nan: bool, rows: Tensor) -> Tensor:
    numbers, length = ops.sum(rows == rows, -1, True), rows.shape[-1]
    middle = ops.trunc_divide(numbers - 1, 2)
    return middle if skips_nan else ops.where(numbers < length, numbers, middle)


def _median(skips_nan: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    not_bool(x.dtype)
    if dim is None:
        return _median(skips_nan, x.reshape(-1), 0)[0]
    return _ranked(x, dim, keepdim, partial(_middle, skips_nan))


lowers("median median.dim")(partial(_median, False))
lowers("nanmedian nanmedian.dim")(partial(_median, True))


def _end_of_longest_run(rows: Tensor) -> Tensor:
    positions = ops.iota(rows.shape[-1], rows.place)
    begins = ops.pad(rows[..., 1:] != rows[..., :-1], (1, 0), True)
    (starts,) = scan(s.maximum, ops.where(begins, positions, 0))
    return ops.argmax(positions - starts, -1, True)


@lowers("mode")
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    return _ranked(x, dim, keepdim, _end_of_longest_run)
