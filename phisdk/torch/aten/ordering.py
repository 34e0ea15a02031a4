"""Scans, sorts and what follows from a sort."""

from __future__ import annotations

from typing import Any

from phisdk import ops
from phisdk.core.tensor import Tensor
from phisdk.torch.aten._arguments import data_type, with_strides
from phisdk.torch.aten._table import lowers


@lowers("cumsum")
def cumsum(x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    return ops.cumsum(x, dim, dtype=data_type(dtype))


@lowers("cumprod")
def cumprod(x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    return ops.cumprod(x, dim, dtype=data_type(dtype))


@lowers("sort sort.stable")
def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Any:
    found = ops.sort(x, dim, descending)
    return tuple(with_strides(t, x.strides) for t in found) if x.meta.is_dense else found


@lowers("topk")
def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return tuple(t.contiguous() for t in ops.topk(x, k, dim, largest))
