"""CUDA's maths library, through which Triton kernels reach the rarer functions."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from functools import partial

from phisdk.codegen.render.c_expressions import LIBRARY
from phisdk.core.dtype import DataType
from phisdk.ir import functions as s
from phisdk.ir.expr import Expr, call, where
from phisdk.ir.tiles import bitcast
from phisdk.ir.unsigned import high_product, integer_of_size, unsigned_right_shift
from phisdk.triton.ttir.parser import Operation
from phisdk.triton.ttir.translator import Translator, Unsupported, Value, rule

_Function = Callable[..., Expr]
_erfc = partial(call, "erfc")


def _norm(*sides: Expr) -> Expr:
    return sides[0] if len(sides) == 1 else call("hypot", sides[0], _norm(*sides[1:]))


def _sin_pi(x: Expr) -> Expr:
    turns = s.round(x)
    return s.sin((x - turns) * math.pi) * (1 - 2 * abs(s.fmod(turns, 2)))


def _ldexp(x: Expr, exponent: Expr) -> Expr:
    """In thirds, since the factor alone may overflow where the result does not."""
    limit = 3 * (127 if x.dtype is DataType.float32 else 1023) - 3
    exponent = s.minimum(s.maximum(exponent, -limit), limit)
    third = s.trunc_divide(exponent, 3)
    for part in (third, third, exponent - 2 * third):
        x = x * call("exp2", part.to(x.dtype))
    return x


def _inverse_erfc(y: Expr) -> Expr:
    """A closed-form guess, and then Newton's steps on the logarithm of erfc."""
    tail = s.minimum(y, 2 - y)
    logarithm = s.log(tail * (2 - tail))
    middle = 4.33 + logarithm / 2
    x = s.sqrt(s.sqrt(middle * middle - logarithm / 0.147) - middle)
    for _ in range(y.dtype.itemsize // 2):
        here = _erfc(x)
        x = x + s.log(here / tail) * here * s.exp(x * x) * (math.sqrt(math.pi) / 2)
    x = where(tail.eq(0), math.inf, x)
    return where(y > 1, -x, x)


def _inverse_erf(y: Expr) -> Expr:
    """Near zero, 1 - y would lose its digits, so the last step uses erf itself."""
    x = _inverse_erfc(1 - abs(y))
    step = (s.erf(x) - abs(y)) * s.exp(x * x) * (math.sqrt(math.pi) / 2)
    return call("copysign", where(abs(y) < 0.5, x - step, x), y)


def _population(x: Expr) -> Expr:
    x = x - (unsigned_right_shift(x, 1) & 0x5555555555555555 % (1 << 8 * x.dtype.itemsize))
    for width in (2, 4, 8, 16, 32)[: x.dtype.itemsize.bit_length() + 1]:
        low = _alternate_fields(width, x.dtype)
        x = (x & low) + (unsigned_right_shift(x, width) & low)
    return x


def _alternate_fields(width: int, dtype: DataType) -> int:
    """Ones in every other field of `width` bits, starting with the lowest."""
    return ((1 << 8 * dtype.itemsize) - 1) // ((1 << width) + 1)


def _leading_zeros(x: Expr) -> Expr:
    for level in range(x.dtype.itemsize.bit_length() + 2):
        x = x | unsigned_right_shift(x, 1 << level)
    return _population(~x)


def _reversed_bits(x: Expr) -> Expr:
    for level in range(x.dtype.itemsize.bit_length() + 2):
        low = _alternate_fields(1 << level, x.dtype)
        x = (x & low) << (1 << level) | unsigned_right_shift(x, 1 << level) & low
    return x


def _signed_high_product(x: Expr, y: Expr) -> Expr:
    return high_product(x, y) - where(x < 0, y, 0) - where(y < 0, x, 0)


_FUNCTIONS: dict[str, _Function] = {name: partial(call, kind) for kind, name in LIBRARY.items()}
_FUNCTIONS |= {name: partial(call, name) for name in ("abs", "add", "sub", "mul", "div", "rsqrt")}
_FUNCTIONS |= {
    "divide": partial(call, "div"),
    "nearbyint": s.round,
    "llrint": s.round,
    "llround": _FUNCTIONS["round"],
    "rcp": lambda x: 1 / x,
    "rcbrt": lambda x: 1 / call("cbrt", x),
    "exp10": lambda x: s.pow(10, x),
    "powi": lambda x, n: s.pow(x, n.to(x.dtype)),
    "fmax": partial(call, "maxnum"),
    "fmin": partial(call, "minnum"),
    "fdim": lambda x, y: where(x <= y, 0, x - y),
    "saturate": lambda x: call("minnum", call("maxnum", x, 0), 1),
    "norm3d": _norm,
    "norm4d": _norm,
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *sides: 1 / _norm(*sides)),
    "sinpi": _sin_pi,
    "cospi": lambda x: _sin_pi(0.5 - abs(s.fmod(x, 2))),
    "normcdf": lambda x: 0.5 * _erfc(x * -math.sqrt(0.5)),
    "normcdfinv": lambda p: -math.sqrt(2) * _inverse_erfc(2 * p),
    "erfinv": _inverse_erf,
    "erfcinv": _inverse_erfc,
    "ldexp": _ldexp,
    "scalbn": _ldexp,
    "ilogb": lambda x: call("logb", x),
    "isnan": s.isnan,
    "isinf": s.isinf,
    **dict.fromkeys(("finite", "isfinite"), lambda x: abs(x) < math.inf),
    "signbit": lambda x: bitcast(x, integer_of_size(x.dtype.itemsize)) < 0,
    "popc": _population,
    "clz": _leading_zeros,
    "ffs": lambda x: where(x.eq(0), 0, _population(x ^ x - 1)),
    "brev": _reversed_bits,
    "umulhi": high_product,
    "umul64hi": high_product,
    "mulhi": _signed_high_product,
    "mul64hi": _signed_high_product,
}
_ROUNDINGS = {"rn": s.round, "rz": s.trunc, "rd": s.floor, "ru": s.ceil}


def _function_for(symbol: str) -> _Function | None:
    """A name says the types too: `tanhf`, `isnand`, `popcll`, `fadd_rn`, `float2int_rz`."""
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    if found := re.fullmatch(r"(?:float|double)2(?:int|ll)_(r\w)", name):
        return _ROUNDINGS[found[1]]
    if re.fullmatch(r"(int|ll|double)2(float|double)_rn", name):
        return lambda x: x
    name = name.removesuffix("_rn")
    stems = [name, name[:-1], name.removesuffix("ll"), name.removeprefix("ll")]
    if name.startswith(("f", "d")):
        stems += [name[1:], name[1:-1]]
    return next((_FUNCTIONS[stem] for stem in stems if stem in _FUNCTIONS), None)


@rule("tt.extern_elementwise")
def _extern(_: Translator, operation: Operation, *operands: Value) -> Value:
    symbol, kind = operation.attribute("symbol"), operation.type
    if re.fullmatch(r"__nv_\w+_as_\w+", symbol):
        return Value(kind, bitcast(operands[0].expr, kind.dtype))
    if not (symbol.startswith("__nv_") and (function := _function_for(symbol))):
        raise Unsupported(f"the external function {symbol} is not supported")
    return Value(kind, function(*(x.expr for x in operands)).to(kind.dtype))


@rule("tt.elementwise_inline_asm")
def _assembly(*_: object) -> None:
    raise Unsupported("inline assembly runs only on the GPU that it was written for")
