"""Arithmetic, comparisons and elementary functions."""

from __future__ import annotations

import math
from typing import Any

from phisdk import ops
from phisdk.core.dtype import DataType, Kind
from phisdk.core.errors import InvalidArgumentError
from phisdk.core.tensor import Tensor
from phisdk.dispatch.infer import meta_of
from phisdk.ops import scalar as s
from phisdk.ops._declare import INEXACT, REAL, REAL_NUMERIC, require, require_kind
from phisdk.ops._overflow import fitting
from phisdk.ops.scalar import Expr
from phisdk.torch.aten._arguments import floating, same_dtype
from phisdk.torch.aten._elementwise import (
    binary,
    elementwise,
    promoted,
    promoted_dtype,
    scaled,
    unary_float,
)
from phisdk.torch.aten._table import decline_unless, lowers

_BOOL = DataType.bool
_KEEP_DTYPE = """abs neg sign floor ceil trunc round bitwise_not logical_not logical_and logical_or
    logical_xor isnan signbit maximum minimum"""
_BECOME_FLOAT = """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh
    cosh tanh asinh acosh atanh erf erfc lgamma reciprocal sigmoid"""

for _name in _KEEP_DTYPE.split():
    lowers(_name)(getattr(ops, _name))
for _name in _BECOME_FLOAT.split():
    lowers(_name)(unary_float(getattr(ops, _name)))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "mul", "fmod", "remainder"):
    lowers(f"{_name}.Tensor {_name}.Scalar")(binary(getattr(ops, _name)))
for _name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
    lowers(f"{_name}.Tensor {_name}.Scalar {_name}.Scalar_Tensor")(getattr(ops, _name))
for _name, _symbol in (("bitwise_left_shift", "__lshift__"), ("bitwise_right_shift", "__rshift__")):
    lowers(f"{_name}.Tensor {_name}.Tensor_Scalar {_name}.Scalar_Tensor")(getattr(ops, _name))
    lowers(f"{_symbol}.Tensor {_symbol}.Scalar")(getattr(ops, _name))

lowers("add.Tensor add.Scalar")(scaled(ops.add))
lowers("atan2")(binary(ops.atan2, floats=True))
_sub = scaled(ops.sub)
_DIVISIONS = {
    None: lowers("div.Tensor div.Scalar")(binary(ops.div, floats=True)),
    "floor": lowers("floor_divide floor_divide.Scalar")(binary(ops.floor_divide)),
    "trunc": binary(ops.trunc_divide),
}
_pow = lowers("pow.Tensor_Tensor pow.Scalar")(binary(ops.pow))
lowers("remainder.Scalar_Tensor")(binary(ops.remainder))
lowers("copysign.Tensor copysign.Scalar")(binary(ops.copysign, floats=True))
lowers("addcmul")(ops.addcmul)
lowers("addcdiv")(ops.addcdiv)


@lowers("sub.Tensor sub.Scalar")
def sub(x: Any, y: Any, alpha: Any = None, *, out: Any = None) -> Tensor:
    for operand in (x, y):
        if type(operand) is bool or (type(operand) is Tensor and operand.meta.dtype is _BOOL):
            raise InvalidArgumentError(
                "Subtraction, the `-` operator, with a bool tensor is not supported; "
                "use `~`, `^` or `logical_not()` instead"
            )
    return _sub(x, y, alpha=alpha, out=out)


@lowers("lerp.Tensor lerp.Scalar")
def lerp(x: Tensor, end: Tensor, weight: Any, *, out: Any = None) -> Tensor:
    same_dtype(x, end, weight if getattr(weight, "ndim", 0) else None)
    require_kind(x.dtype, INEXACT)
    return ops.lerp(x, end, weight, out=out)


@lowers("rsub.Tensor rsub.Scalar")
def rsub(x: Tensor, y: Any, alpha: Any = None) -> Tensor:
    return sub(y, x, alpha)


@lowers("div.Tensor_mode div.Scalar_mode")
def divide(x: Any, y: Any, *, rounding_mode: str | None = None, out: Any = None) -> Tensor:
    known = rounding_mode in _DIVISIONS
    require(known, f"rounding_mode must be None, 'trunc' or 'floor', not {rounding_mode!r}")
    return _DIVISIONS[rounding_mode](x, y, out=out)


@elementwise(kinds=INEXACT)
def _cube(x: Expr) -> Expr:
    return x * x * x


_CHEAP_POWERS = {2: ops.square, 3: _cube, 0.5: ops.sqrt, -0.5: ops.rsqrt, -1: ops.reciprocal}


@lowers("pow.Tensor_Scalar")
def power(x: Tensor, exponent: Any, *, out: Any = None) -> Tensor:
    if x.dtype.kind >= Kind.FLOAT:
        if exponent in _CHEAP_POWERS and not isinstance(exponent, complex):
            return _CHEAP_POWERS[exponent](x, out=out)
    elif isinstance(exponent, int):
        require(exponent >= 0, "Integers to negative integer powers are not allowed.")
        decline_unless(x.dtype.is_integer or type(exponent) is int, "both operands are bool")
        fitting(exponent, x.dtype)
    return _pow(x, exponent, out=out)


@lowers("clamp clamp.Tensor clamp_min clamp_min.Tensor")
def clamp(x: Tensor, min: Any = None, max: Any = None, *, out: Any = None) -> Tensor:
    if x.dtype is DataType.bool:
        bounds = [meta_of(bound) for bound in (min, max) if bound is not None]
        decline_unless(promoted_dtype([x.meta, *bounds]) is not x.dtype, "all operands are bool")
    elif x.dtype.is_integer:
        # A bound that the dtype cannot hold would wrap around.
        low, high = x.dtype.limits
        inside = all(low <= bound <= high for bound in (min, max) if isinstance(bound, int))
        decline_unless(inside, "a bound is outside the range of the dtype")
        x, min, max = promoted(False, x, min, max)
    return ops.clamp(x, min, max, out=out)


@lowers("clamp_max clamp_max.Tensor")
def clamp_max(x: Tensor, max: Any, *, out: Any = None) -> Tensor:
    return clamp(x, None, max, out=out)


@lowers("where.self")
def where(condition: Any, x: Any, y: Any) -> Tensor:
    is_bytes = isinstance(condition, Tensor) and condition.dtype is DataType.uint8
    return ops.where(condition.astype(DataType.bool) if is_bytes else condition, x, y)


@lowers("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(x: Tensor, mask: Any, value: Any, *, out: Any = None) -> Tensor:
    if isinstance(value, Tensor):
        require(not value.ndim, f"masked_fill takes a 0-dimensional value, not {value.meta}")
        filled = ops.where(mask, value.astype(x.dtype), x, out=out)
    else:
        filled = ops.masked_fill(x, mask, value, out=out)
    return filled.contiguous() if out is None else filled


@lowers("isinf")
def isinf(x: Tensor) -> Tensor:
    decline_unless(not x.dtype.is_complex, "the input is complex")
    return ops.isinf(x)


@elementwise("angle", floats=True)
def angle(x: Expr) -> Expr:
    return s.where(x < 0, math.pi, s.where(s.isnan(x), x, 0))


@elementwise("fmax", REAL)
def fmax(x: Expr, y: Expr) -> Expr:
    return s.where(s.isnan(y) | (y < x), x, y)


@elementwise("fmin", REAL)
def fmin(x: Expr, y: Expr) -> Expr:
    return s.where(s.isnan(y) | (x < y), x, y)


@elementwise("hypot")
def hypot(x: Expr, y: Expr) -> Expr:
    low, high = s.minimum(abs(x), abs(y)), s.maximum(abs(x), abs(y))
    ratio = s.where(high.eq(0), 0, low / high)
    return s.where(s.isinf(x) | s.isinf(y), math.inf, high * s.sqrt(1 + ratio * ratio))


@elementwise(kinds=REAL_NUMERIC)
def _round_to(x: Expr, up: Any = 1.0, down: Any = 1.0) -> Expr:
    return s.round(x * up / down) * down / up


@lowers("round.decimals")
def round_decimals(x: Tensor, *, decimals: int, out: Any = None) -> Tensor:
    decline_unless(x.dtype.is_float and abs(decimals) < 38, "it takes floats and up to 37 digits")
    return _round_to(x, 10.0 ** max(decimals, 0), 10.0 ** max(-decimals, 0), out=out)


@lowers("ldexp.Tensor")
def ldexp(x: Tensor, exponent: Any) -> Tensor:
    return _scale_by_two(floating(x), exponent)


@elementwise()
def _scale_by_two(x: Expr, exponent: Expr) -> Expr:
    # In two halves, since 2 ** exponent alone may not fit where the product does.
    half = s.where(s.isinf(exponent), 0, s.trunc(exponent * 0.5))
    return x * s.pow(2, half) * s.pow(2, exponent - half)
