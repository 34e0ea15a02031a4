"""Each intrinsic as a NumPy function `f(*args, out=None)` with PyTorch's meaning.

The result is `out`, which may be one of the arguments, or else a new array.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from phisdk.plugin import DataType, Expr, errors, scalar, shapes
from phisdk_cpu.arrays import FEW, Array, Shape

Function = Callable[..., Array]

_NUMPY_NAMES = {
    "sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative", "pow": "power",
    "lt": "less", "le": "less_equal", "eq": "equal", "ne": "not_equal", "round": "rint",
    "bitwise_left_shift": "left_shift", "bitwise_right_shift": "right_shift",
}  # fmt: skip
_ATANH_OF_ERF = (
    1.41852228e-07, -5.6684758e-06, 8.76373292e-05, -6.19784666e-04, -1.91830792e-04,
    0.102769056, 1.12837927,
)  # fmt: skip
"""A minimax fit of atanh(erf(x)) / x in x * x, which gives erf a relative error under 3e-7."""
_LOG_OF_ERFC = (
    0.154164442477, -0.727370318251, 1.25765936738, -0.819510164489, 0.0129179715377,
    -0.0438766304366, 0.0485877114416, 0.383971037008, 0.998917703358, -1.26546096809,
)  # fmt: skip
"""A least-squares fit of log(erfc(x) / t) + x * x in t = 2 / (2 + x), within 2e-7 up to x = 11."""


def simplify(node: Expr) -> Expr:
    """`node` in terms of what NumPy does rightly and with vector code."""
    if node.kind == "neg" and not node.dtype.is_complex:
        return node.args[0] * -1  # NumPy 2.4's `negative` misreads some strides.
    if node.kind == "cast" and node.dtype.is_integer:
        (x,) = node.args  # From a narrow float, ml_dtypes does not wrap as C does.
        return x.to(x.dtype.compute).to(node.dtype)
    if node.kind == "rsqrt":
        return 1 / scalar.sqrt(*node.args)
    if node.kind == "trunc_divide" and node.dtype.is_float:
        return scalar.trunc(node.args[0] / node.args[1])
    if node.kind == "erf" and node.dtype is DataType.float32:
        (x,) = node.args
        return scalar.tanh(_polynomial(_ATANH_OF_ERF, x * x) * x)
    if node.kind == "erfc" and node.dtype is DataType.float32:
        x = abs(node.args[0]).to(DataType.float64)
        t = 2 / (2 + x)
        tail = (t * scalar.exp(_polynomial(_LOG_OF_ERFC, t) - x * x)).to(node.dtype)
        return scalar.where(node.args[0] < 0, 2 - tail, tail)
    return node


def _polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    return reduce(lambda total, c: total * x + c, coefficients[1:], scalar.const(coefficients[0]))


def _refusing_zero(divide: Function) -> Function:
    def checked(x: Array, y: Array, out: Array = None) -> Array:
        if not y.all():
            raise errors.DivisionByZeroError("integer division by zero")
        return divide(x, y, out)

    return checked


def _check(node: Expr, shape: Shape, value: Array, ok: Array, out: Array = None) -> Array:
    if not ok.all():
        error, message = node.value
        raise error(message)
    if out is None:
        out = np.empty(shape, node.dtype.numpy)
    out[...] = value
    return out


def _integer_trunc_divide(x: Array, y: Array, out: Array = None) -> Array:
    return np.floor_divide(x - np.fmod(x, y), y, out)


def _integer_pow(x: Array, y: Array, out: Array = None) -> Array:
    negative = y < 0
    vanishes = negative & (x != 1) & (x != -1)
    return np.multiply(np.power(x, np.where(negative, y & 1, y)), ~vanishes, out)


_INTEGER = {
    "trunc_divide": _refusing_zero(_integer_trunc_divide),
    "floor_divide": _refusing_zero(np.floor_divide),
    "fmod": _refusing_zero(np.fmod),
    "remainder": _refusing_zero(np.remainder),
    "pow": _integer_pow,
}
_POWERS: dict[float, Function] = {
    2: np.square,
    3: lambda x, out: np.multiply(x * x, x, out),
    -1: np.reciprocal,
    -2: lambda x, out: np.reciprocal(x * x, out),
}


def _power_of_number(x: Array, y: Array, out: Array = None) -> Array:
    """NumPy's general power is a hundred times slower where `x` is negative."""
    exponent = y.item()
    if exponent in _POWERS:
        return _POWERS[exponent](x, out)
    if exponent % 2 == 1:
        return np.copysign(np.power(np.abs(x), y), x, out)
    return np.power(np.abs(x) if exponent % 2 == 0 else x, y, out)


def _where(condition: Array, x: Array, y: Array, out: Array = None) -> Array:
    if out is None:
        return np.where(condition, x, y)
    out[...] = np.where(condition, x, y)
    return out


def _where_by_bits(shape: Shape, condition: Array, x: Array, y: Array, out: Array = None) -> Array:
    """Without the branch for each element, which a processor cannot predict."""
    if out is None:
        out = np.empty_like(x if x.shape == shape else y, shape=shape)
    if 8 * condition.size <= out.size and ((every := condition.all()) or not condition.any()):
        out[...] = x if every else y
        return out
    bits = f"u{x.itemsize}"
    if condition.size < out.size:
        condition = condition.astype(bits)
    for kept, zero in ((x, y), (y, x)):
        if not zero.ndim and not zero.view(bits):
            np.multiply(
                kept.view(bits), condition if kept is x else condition ^ True, out.view(bits)
            )
            return out
    change = np.bitwise_xor(x.view(bits), y.view(bits))
    change = np.multiply(change, condition, change if change.shape == shape else None)
    np.bitwise_xor(change, y.view(bits), out.view(bits))
    return out


def _bounded(kind: str, dtype: DataType, swapped: bool) -> Function:
    """Against one number, `clip` has vector code, and `maximum` and `minimum` do not."""
    low, high = (np.array(limit, dtype.numpy) for limit in dtype.limits)

    def bounded(x: Array, y: Array, out: Array = None) -> Array:
        x, y = (y, x) if swapped else (x, y)
        return x.clip(y, high, out) if kind == "maximum" else x.clip(low, y, out)

    return bounded


def function_for(node: Expr, given: Sequence[Shape]) -> Function:
    """The function for `node`, whose arguments have the `given` shapes."""
    kind, dtype, shape = node.kind, node.dtype, shapes.broadcast_shapes(*given)
    many = math.prod(shape) > FEW
    if dtype.is_integer and kind in _INTEGER:
        return _INTEGER[kind]
    if kind == "checked":
        return partial(_check, node, shape)
    if kind == "where":
        return partial(_where_by_bits, shape) if many and dtype.itemsize <= 8 else _where
    if kind == "pow" and dtype.is_float and given[1] == ():
        return _power_of_number
    if kind in ("maximum", "minimum") and dtype.is_float and many and () in given:
        return _bounded(kind, dtype, given[0] == ())
    if kind in ("erf", "erfc", "lgamma"):
        import scipy.special  # Slow to import, and seldom needed.

        if kind == "lgamma":  # SciPy gives -inf for -inf, where C gives +inf as at every pole.
            return lambda x, out=None: scipy.special.gammaln(np.where(x == -np.inf, -x, x), out)
        return getattr(scipy.special, kind)
    return getattr(np, _NUMPY_NAMES.get(kind, kind))
