"""Elementwise lowerings, with PyTorch's promotion under any default dtype."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from phisdk import ops
from phisdk.core.dtype import DataType, Kind
from phisdk.core.meta import TensorMeta, result_type
from phisdk.core.tensor import Tensor
from phisdk.dispatch.infer import meta_of
from phisdk.ops._declare import FLOAT
from phisdk.ops.scalar import Expr
from phisdk.torch.aten._arguments import default_dtype, floating
from phisdk.torch.aten._table import Lowering, decline_unless, lowers


def promoted_dtype(metas: Sequence[Any], floats: bool = False) -> DataType:
    """`torch.result_type`; with `floats`, integers become the default float."""
    dtype = result_type(metas)
    by_tensor = any(meta.dtype.kind >= Kind.FLOAT for meta in metas if not meta.is_number)
    if by_tensor or not (floats or dtype.kind >= Kind.FLOAT):
        return dtype
    return default_dtype(max(dtype.kind, Kind.FLOAT))


def promoted(floats: bool, *operands: Any) -> list[Any]:
    """Operands that give PyTorch's dtype in the catalogue, where float32 is always the default."""
    dtype = promoted_dtype([meta_of(x) for x in operands if x is not None], floats)
    return [
        x.astype(dtype) if isinstance(x, Tensor) and x.dtype.kind < dtype.kind else x
        for x in operands
    ]


# These are on the hottest path, so each spells its parameters out.
_default, _FLOAT32 = torch.get_default_dtype, torch.float32


def unary_float(function: Lowering) -> Lowering:
    def lowering(x: Tensor, *, out: Tensor | None = None) -> Tensor:
        return function(x if _default() is _FLOAT32 else floating(x), out=out)

    return lowering


def binary(function: Lowering, floats: bool = False) -> Lowering:
    def lowering(x: Any, y: Any, *, out: Tensor | None = None) -> Tensor:
        if _default() is not _FLOAT32:
            x, y = promoted(floats, x, y)
        return function(x, y, out=out)

    return lowering


def scaled(function: Lowering) -> Lowering:
    def lowering(x: Any, y: Any, alpha: Any = None, *, out: Tensor | None = None) -> Tensor:
        if _default() is not _FLOAT32:
            x, y = promoted(False, x, y)
        return function(x, y, alpha=alpha, out=out)

    return lowering


@dataclass(frozen=True)
class _Typed:
    """The body of a `fused` op that computes in one dtype and rounds once."""

    body: Callable[..., Expr]
    dtype: DataType

    def __call__(self, *operands: Expr) -> Expr:
        wide = self.dtype.compute
        result = self.body(*(x.to(wide if x.weak else self.dtype).to(wide) for x in operands))
        return result if result.dtype is DataType.bool else result.to(self.dtype)


def elementwise(
    names: str = "", kinds: Sequence[Kind] = FLOAT, floats: bool = False
) -> Callable[[Callable[..., Expr]], Lowering]:
    """Lower overloads to a scalar expression of their arguments, which promote to one of `kinds`.

    Parameters after the first that have defaults are options: they take no part in promotion.
    """

    def declare(body: Callable[..., Expr]) -> Lowering:
        parameters = inspect.signature(body).parameters.values()
        defaults = tuple(parameter.default for parameter in parameters)
        count = defaults.count(inspect.Parameter.empty)

        @lru_cache(maxsize=1024)
        def typed(default: Any, *metas: TensorMeta) -> _Typed:
            dtype = promoted_dtype(metas, floats)
            decline_unless(dtype.kind in kinds, f"it has no formula for {dtype}")
            return _Typed(body, dtype)

        def lowering(*operands: Any, out: Tensor | None = None) -> Tensor:
            chosen = typed(_default(), *map(meta_of, operands[:count]))
            return ops.fused(chosen, *operands, *defaults[len(operands) :], out=out)

        return lowers(names)(lowering)

    return declare
