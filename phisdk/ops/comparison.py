"""Comparisons, logic and selection."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from phisdk.core.dtype import DataType
from phisdk.dispatch.entry import OpFunction
from phisdk.dispatch.samples import Data, Sample
from phisdk.ops import scalar as s
from phisdk.ops._declare import ANY_KIND, REAL, pointwise, require_kind
from phisdk.ops._overflow import fitting
from phisdk.ops.scalar import Expr, ScalarExpr

_BOOL = DataType.bool
_MASK = Data((3, 67), dtype=_BOOL)


def _to_bool(dtype: DataType) -> DataType:
    return _BOOL


def _test(name: str, doc: str, test: Callable[..., Expr], kinds: Any, **options: Any) -> OpFunction:
    def body(x: Expr, y: Expr) -> Expr:
        return test(x, y)

    body.__name__, body.__doc__ = name, doc
    return pointwise(kinds, returns=_to_bool, **options)(body)


def _logical(name: str, doc: str, combine: Callable[..., Expr]) -> OpFunction:
    return _test(name, doc, lambda x, y: combine(x.to(_BOOL), y.to(_BOOL)), ANY_KIND)


lt = _test("lt", "x < y.", operator.lt, REAL, primitive=True)
le = _test("le", "x <= y.", operator.le, REAL)
gt = _test("gt", "x > y.", operator.gt, REAL)
ge = _test("ge", "x >= y.", operator.ge, REAL)
eq = _test("eq", "x == y.", Expr.eq, ANY_KIND, primitive=True)
ne = _test("ne", "x != y.", Expr.ne, ANY_KIND)
logical_and = _logical("logical_and", "Whether both are non-zero.", operator.and_)
logical_or = _logical("logical_or", "Whether either is non-zero.", operator.or_)
logical_xor = _logical("logical_xor", "Whether just one is non-zero.", operator.xor)


@pointwise(returns=_to_bool)
def logical_not(x: Expr) -> Expr:
    """Whether x is zero."""
    return ~x.to(_BOOL)


@pointwise(returns=_to_bool)
def isnan(x: Expr) -> Expr:
    """Whether x is NaN."""
    return s.isnan(x)


@pointwise(REAL, returns=_to_bool)
def isinf(x: Expr) -> Expr:
    """Whether x is infinite."""
    return s.isinf(x) if x.dtype.is_float else x.ne(x)


@pointwise(returns=_to_bool)
def isfinite(x: Expr) -> Expr:
    """Whether x is neither infinite nor NaN."""
    return (x * 0).eq(0)


@pointwise(REAL, returns=_to_bool)
def signbit(x: Expr) -> Expr:
    """Whether x is negative, or -0.0."""
    return s.signbit(x)


@pointwise(
    primitive=True,
    fixed={"condition": _BOOL},
    samples=[Sample(_MASK, (3, 67), (67,)), Sample(_MASK, (3, 1), 1)],
)
def where(condition: Expr, x: Expr, y: Expr) -> Expr:
    """x where `condition` holds, else y."""
    require_kind(condition.dtype, [_BOOL.kind], "the condition")
    return s.where(condition, x, y)


@pointwise(
    fixed={"mask": _BOOL}, number_checks={"value": fitting}, samples=[Sample((2, 3, 67), _MASK, 1)]
)
def masked_fill(x: Expr, mask: Expr, value: ScalarExpr) -> Expr:
    """x, with `value` where `mask` holds."""
    require_kind(mask.dtype, [_BOOL.kind], "the mask")
    return s.where(mask, value.to(x.dtype), x)
