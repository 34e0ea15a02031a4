"""Elementwise arithmetic, rounding and bit operations."""

from __future__ import annotations

from typing import Any

from phisdk.core.dtype import DataType, Kind
from phisdk.dispatch.entry import OpFunction
from phisdk.dispatch.samples import Data, Sample
from phisdk.ops import scalar as s
from phisdk.ops._declare import (
    BITS,
    FLOAT,
    INEXACT,
    NUMERIC,
    REAL,
    REAL_NUMERIC,
    pointwise,
    require,
    require_kind,
)
from phisdk.ops._overflow import fitting_arithmetic
from phisdk.ops.scalar import Expr, ScalarExpr

_SCALED = [
    Sample((3, 5), (3, 5)),
    Sample((2, 1, 67), (3, 1)),
    Sample((), 2),
    Sample((7,), (7,), alpha=2),
]
_DIVISIONS = [
    Sample(Data((3, 67), -20, 20), Data((67,), 1, 6)),
    Sample(Data((9,), -20, 20), -3),
    Sample(7, Data((4,), 1, 6)),
]
_SHIFTS = [Sample(Data((3, 67), -100, 100), Data((67,), 0, 7)), Sample((5,), 2)]


def _binary(name: str, doc: str, *args: Any, **options: Any) -> OpFunction:
    def body(x: Expr, y: Expr) -> Expr:
        return s.call(name, x, y)

    body.__name__, body.__doc__ = name, doc
    return pointwise(*args, **options)(body)


def _scaled(y: Expr, alpha: Expr | None) -> Expr:
    if alpha is None:
        return y
    is_bool = alpha.dtype is DataType.bool
    fits = (
        y.dtype is alpha.dtype if is_bool else alpha.dtype.kind <= max(y.dtype.kind, Kind.INTEGER)
    )
    require(fits, f"alpha must not be {alpha.dtype.kind.name.lower()} for {y.dtype} inputs")
    return y * alpha.to(y.dtype)


@pointwise(
    primitive=True, extras=("alpha",), number_checks={"alpha": fitting_arithmetic}, samples=_SCALED
)
def add(x: Expr, y: Expr, *, alpha: ScalarExpr | None = None) -> Expr:
    """x + alpha * y."""
    return x + _scaled(y, alpha)


@pointwise(
    NUMERIC,
    number_checks={"alpha": lambda alpha, dtype: fitting_arithmetic(-alpha, dtype)},
    samples=_SCALED,
)
def sub(x: Expr, y: Expr, *, alpha: ScalarExpr | None = None) -> Expr:
    """x - alpha * y."""
    return x - _scaled(y, alpha)


@pointwise(
    floats=lambda arguments: arguments["rounding_mode"] is None,
    primitive=True,
    extras=("rounding_mode",),
    samples=_DIVISIONS,
)
def div(x: Expr, y: Expr, *, rounding_mode: str | None = None) -> Expr:
    """x / y: in floating point, or rounded by "trunc" or "floor"."""
    if rounding_mode is None:
        return x / y
    require(rounding_mode in ("trunc", "floor"), f"unknown rounding_mode {rounding_mode!r}")
    require_kind(x.dtype, REAL_NUMERIC)
    return s.call(f"{rounding_mode}_divide", x, y)


mul = _binary("mul", "x * y.", primitive=True)
trunc_divide = _binary(
    "trunc_divide", "x / y, rounded toward zero.", REAL_NUMERIC, primitive=True, samples=_DIVISIONS
)
floor_divide = _binary("floor_divide", "x / y, rounded down.", REAL_NUMERIC, samples=_DIVISIONS)
fmod = _binary(
    "fmod", "The remainder with the sign of x.", REAL_NUMERIC, primitive=True, samples=_DIVISIONS
)
remainder = _binary(
    "remainder", "The remainder with the sign of y.", REAL_NUMERIC, samples=_DIVISIONS
)
pow = _binary(
    "pow",
    "x to the power y. A negative integer power is 0, unless x is 1 or -1.",
    NUMERIC,
    primitive=True,
    samples=[Sample(Data((3, 67), 0.5, 4), Data((67,), -2, 4)), Sample((9,), 3), Sample(2, (5,))],
)
maximum = _binary("maximum", "The larger, or NaN if either is.", REAL, primitive=True)
minimum = _binary("minimum", "The smaller, or NaN if either is.", REAL)
atan2 = _binary("atan2", "The angle of the point whose height is x.", FLOAT, floats=True)
bitwise_and = _binary("bitwise_and", "x & y.", BITS, primitive=True)
bitwise_xor = _binary("bitwise_xor", "x ^ y.", BITS, primitive=True)
bitwise_or = _binary("bitwise_or", "x | y.", BITS)
bitwise_right_shift = _binary(
    "bitwise_right_shift",
    "x >> y, keeping the sign. A count that is negative or too large shifts everything out.",
    [Kind.INTEGER],
    primitive=True,
    samples=_SHIFTS,
)
bitwise_left_shift = _binary(
    "bitwise_left_shift",
    "x << y. A count that is negative or too large gives 0.",
    [Kind.INTEGER],
    samples=_SHIFTS,
)


@pointwise(BITS)
def bitwise_not(x: Expr) -> Expr:
    """~x."""
    return ~x


@pointwise(NUMERIC)
def neg(x: Expr) -> Expr:
    """-x."""
    return -x


@pointwise(NUMERIC, returns=lambda dtype: dtype.real)
def abs(x: Expr) -> Expr:
    """|x|."""
    return s.call("abs", x)


@pointwise(REAL)
def sign(x: Expr) -> Expr:
    """-1, 0 or 1; 0 for NaN."""
    if x.dtype is DataType.bool:
        return x
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@pointwise(floats=True, domain=(1, 5))
def reciprocal(x: Expr) -> Expr:
    """1 / x."""
    return 1 / x


@pointwise(NUMERIC)
def square(x: Expr) -> Expr:
    """x * x."""
    return x * x


def _rounded(name: str, x: Expr) -> Expr:
    return s.call(name, x) if x.dtype.is_float else x


@pointwise(REAL_NUMERIC, primitive=True)
def floor(x: Expr) -> Expr:
    """Round down."""
    return _rounded("floor", x)


@pointwise(REAL_NUMERIC)
def ceil(x: Expr) -> Expr:
    """Round up."""
    return _rounded("ceil", x)


@pointwise(REAL_NUMERIC)
def trunc(x: Expr) -> Expr:
    """Round toward zero."""
    return _rounded("trunc", x)


@pointwise(REAL_NUMERIC)
def round(x: Expr) -> Expr:
    """Round to the nearest integer, halves to even."""
    return _rounded("round", x)


@pointwise(
    REAL_NUMERIC,
    number_checks=dict.fromkeys(["min", "max"], fitting_arithmetic),
    samples=[Sample((3, 67), -1, 2), Sample((9,), 0.1), Sample((3, 5), max=(5,))],
)
def clamp(x: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    """x, raised to `min` and then lowered to `max`."""
    require(min is not None or max is not None, "give at least one of min and max")
    x = x if min is None else s.maximum(x, min)
    return x if max is None else s.minimum(x, max)


@pointwise(FLOAT, floats=True)
def copysign(x: Expr, y: Expr) -> Expr:
    """|x| with the sign of y."""
    size = s.call("abs", x)
    return s.where(s.signbit(y), -size, size)


@pointwise(INEXACT, number_checks={"weight": fitting_arithmetic})
def lerp(x: Expr, end: Expr, weight: Expr) -> Expr:
    """x + weight * (end - x), exact at both ends."""
    near = s.call("abs", weight) < 0.5
    return s.where(near, x, end) + s.where(near, weight, weight - 1) * (end - x)


@pointwise(
    NUMERIC,
    number_checks={"value": fitting_arithmetic},
    samples=[Sample((3, 5), (5,), (3, 1), value=2)],
)
def addcmul(x: Expr, a: Expr, b: Expr, *, value: ScalarExpr = 1) -> Expr:  # type: ignore[assignment]
    """x + value * a * b."""
    return x + value.to(x.dtype) * a * b


@pointwise(
    INEXACT,
    number_checks={"value": fitting_arithmetic},
    samples=[Sample((3, 5), (5,), Data((3, 1), 1, 5), value=2)],
)
def addcdiv(x: Expr, a: Expr, b: Expr, *, value: ScalarExpr = 1) -> Expr:  # type: ignore[assignment]
    """x + value * a / b."""
    return x + value.to(x.dtype) * a / b
