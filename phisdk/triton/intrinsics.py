"""What generated kernels call. Reductions keep their axis."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def widened(x: tl.tensor) -> tl.tensor:
    """Triton reduces and scans nothing narrower than 32 bits."""
    if x.dtype.primitive_bitwidth < 32:
        x = x.to(tl.float32) if x.dtype.is_floating() else x.to(tl.int32)
    return x


@triton.jit
def _mirror_negatives(bits: tl.tensor) -> tl.tensor:
    """Turns a float's sign and magnitude into an integer's order, and back."""
    width: tl.constexpr = bits.dtype.primitive_bitwidth
    return tl.where(bits < 0, bits ^ (2 ** (width - 1) - 1), bits)


@triton.jit
def _order_key(x: tl.tensor, NAN_IS_LARGEST: tl.constexpr) -> tl.tensor:
    """An integer that compares as `x` does. Triton's own max and min would drop a NaN."""
    key = widened(x)
    if key.dtype.is_floating():
        bits = key.to(tl.int64 if key.dtype.is_fp64() else tl.int32, bitcast=True)
        largest: tl.constexpr = 2 ** (bits.dtype.primitive_bitwidth - 1) - 1
        end = tl.full((), largest if NAN_IS_LARGEST else -largest - 1, bits.dtype)
        key = tl.where(key != key, end, _mirror_negatives(bits))
    return key


@triton.jit
def _from_key(key: tl.tensor, like: tl.tensor) -> tl.tensor:
    if like.dtype.is_floating():
        value = _mirror_negatives(key).to(like.dtype, bitcast=True)
    else:
        value = key.to(like.dtype)
    return value


@triton.jit
def reduce_amax(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return _from_key(tl.max(_order_key(x, True), AXIS, keep_dims=True), x)


@triton.jit
def reduce_amin(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return _from_key(tl.min(_order_key(x, False), AXIS, keep_dims=True), x)


@triton.jit
def reduce_sum(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.sum(widened(x), AXIS, keep_dims=True).to(x.dtype)


@triton.jit
def _multiply(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x * y


@triton.jit
def reduce_prod(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.reduce(widened(x), AXIS, _multiply, keep_dims=True).to(x.dtype)


@triton.jit
def running_sum(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.cumsum(widened(x), AXIS).to(x.dtype)


@triton.jit
def running_prod(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.cumprod(widened(x), AXIS).to(x.dtype)


@triton.jit
def integer_pow(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """By squaring. A negative power is 0, unless `x` is 1 or -1."""
    base, power = tl.broadcast(widened(x), widened(y))
    result = tl.where((power < 0) & (tl.abs(base) != 1), 0, 1).to(base.dtype)
    power = tl.where(power < 0, power & 1, power)
    for _ in range(x.dtype.primitive_bitwidth):
        result = tl.where((power & 1) != 0, result * base, result)
        base, power = base * base, power >> 1
    return result.to(x.dtype)


@triton.jit
def pow_by_number(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Models mostly square and cube, which the general function would make compute-bound."""
    if y == 2:
        result = x * x
    elif y == 3:
        result = x * x * x
    else:
        result = libdevice.pow(x, y)
    return result
