"""Unsigned arithmetic on the bits of signed integers, which are all that the IR has."""

from __future__ import annotations

from phisdk.core.dtype import DataType
from phisdk.ir.expr import Expr
from phisdk.ir.tiles import literal, select

_INT64 = DataType.int64


def integer_of_size(nbytes: int) -> DataType:
    return DataType(f"int{8 * nbytes}")


def zero_extended(x: Expr, dtype: DataType) -> Expr:
    if x.dtype is DataType.bool or x.dtype is dtype:
        return x.to(dtype)
    return x.to(dtype) & (1 << 8 * x.dtype.itemsize) - 1


def in_unsigned_order(x: Expr) -> Expr:
    """A signed integer that compares as `x` does when it is read as unsigned."""
    if x.dtype is DataType.bool:
        return x
    return x ^ literal(x.dtype.limits[0], x.dtype)


def unsigned_maximum(x: Expr, y: Expr) -> Expr:
    return select(in_unsigned_order(x) < in_unsigned_order(y), y, x)


def unsigned_minimum(x: Expr, y: Expr) -> Expr:
    return select(in_unsigned_order(x) < in_unsigned_order(y), x, y)


def unsigned_right_shift(x: Expr, by: Expr | int) -> Expr:
    count = by if isinstance(by, Expr) else literal(by, x.dtype)
    return Expr("unsigned_right_shift", x.dtype, (x, count))


def high_product(x: Expr, y: Expr) -> Expr:
    """The upper half of the unsigned product."""
    width = 8 * x.dtype.itemsize
    if width < 64:
        product = zero_extended(x, _INT64) * zero_extended(y, _INT64)
        return unsigned_right_shift(product, width).to(x.dtype)
    x_low, y_low = x & 0xFFFFFFFF, y & 0xFFFFFFFF
    x_high, y_high = unsigned_right_shift(x, 32), unsigned_right_shift(y, 32)
    first = x_high * y_low + unsigned_right_shift(x_low * y_low, 32)
    second = x_low * y_high + (first & 0xFFFFFFFF)
    return x_high * y_high + unsigned_right_shift(first, 32) + unsigned_right_shift(second, 32)
