"""Conversions between floats, among them the 8-bit ones that C lacks."""

from __future__ import annotations

from typing import NamedTuple

from phisdk.core.dtype import DataType
from phisdk.ir import functions as s
from phisdk.ir.expr import Expr, where
from phisdk.ir.tiles import bitcast
from phisdk.ir.unsigned import integer_of_size
from phisdk.triton.ttir.parser import Type
from phisdk.triton.ttir.translator import Unsupported

_INT32, _FLOAT32 = DataType.int32, DataType.float32


class _Format(NamedTuple):
    mantissa: int
    bias: int
    largest: int
    """The bits of the largest finite value."""
    has_infinity: bool


_FORMATS = {"f8E4M3FN": _Format(3, 7, 0x7E, False), "f8E5M2": _Format(2, 15, 0x7B, True)}


def is_float8(kind: Type) -> bool:
    return kind.element.startswith("f8")


def _format(kind: Type) -> _Format:
    if kind.element not in _FORMATS:
        raise Unsupported(f"the type {kind.element} is not supported")
    return _FORMATS[kind.element]


def widened(x: Expr, kind: Type) -> Expr:
    """A number of type `kind`, in a type that has arithmetic."""
    if not is_float8(kind):
        return x.to(x.dtype.compute)
    mantissa, bias, largest, has_infinity = _format(kind)
    size = x.to(_INT32) & 0x7F
    normal = bitcast((size << 23 - mantissa) + (127 - bias << 23), _FLOAT32)
    finite = where(size < 1 << mantissa, size.to(_FLOAT32) * 2.0 ** (1 - bias - mantissa), normal)
    value = where(size <= largest, finite, float("nan"))
    if has_infinity:
        value = where(size.eq(largest + 1), float("inf"), value)
    return where(x < 0, -value, value)


def narrowed(x: Expr, kind: Type, towards_zero: bool = False) -> Expr:
    """`x` as a `kind`. The 8-bit floats saturate, as they do on a GPU."""
    nearest = _to_float8(x.to(_FLOAT32), _format(kind)) if is_float8(kind) else x.to(kind.dtype)
    if not towards_zero:
        return nearest
    bits = bitcast(nearest, integer_of_size(nearest.dtype.itemsize))
    went_away = abs(widened(nearest, kind)) > abs(x)
    return bitcast(bits - went_away.to(bits.dtype), nearest.dtype)


def _to_float8(x: Expr, format: _Format) -> Expr:
    mantissa, bias, largest, _ = format
    bits, dropped = bitcast(x, _INT32), 23 - mantissa
    size = bits & 0x7FFFFFFF
    half = (1 << dropped - 1) - 1 + (size >> dropped & 1)
    normal = size - (127 - bias << 23) + half >> dropped
    small = s.round(s.minimum(abs(x), 1.0) * 2.0 ** (bias + mantissa - 1)).to(_INT32)
    finite = where(abs(x) < 2.0 ** (1 - bias), small, s.minimum(normal, largest))
    return (where(s.isnan(x), 0x7F, finite) | bits >> 24 & 0x80).to(DataType.int8)
