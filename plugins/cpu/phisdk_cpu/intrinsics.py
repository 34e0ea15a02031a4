"""Each intrinsic as a NumPy function `f(*args, out=None)` with PyTorch's meaning."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from phisdk.plugin import Expr, errors

_NUMPY_NAMES = {
    "sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative", "pow": "power",
    "lt": "less", "le": "less_equal", "eq": "equal", "ne": "not_equal", "round": "rint",
    "bitwise_left_shift": "left_shift", "bitwise_right_shift": "right_shift",
}  # fmt: skip
_SCIPY_NAMES = {"erf": "erf", "erfc": "erfc", "lgamma": "gammaln"}


def _checked(divide: Callable[..., Any]) -> Callable[..., Any]:
    def checked(x: Any, y: Any, out: Any = None) -> Any:
        if not np.all(y):
            raise errors.DivisionByZeroError("integer division by zero")
        return divide(x, y, out)

    return checked


def _integer_trunc_divide(x: Any, y: Any, out: Any = None) -> Any:
    return np.floor_divide(x - np.fmod(x, y), y, out)


def _integer_pow(x: Any, y: Any, out: Any = None) -> Any:
    negative = y < 0
    vanishes = negative & (x != 1) & (x != -1)
    return np.multiply(np.power(x, np.where(negative, y & 1, y)), ~vanishes, out)


def _where(condition: Any, x: Any, y: Any, out: Any = None) -> Any:
    if out is None:
        return np.where(condition, x, y)
    out[...] = np.where(condition, x, y)
    return out


_INTEGER = {
    "trunc_divide": _checked(_integer_trunc_divide),
    "floor_divide": _checked(np.floor_divide),
    "fmod": _checked(np.fmod),
    "remainder": _checked(np.remainder),
    "pow": _integer_pow,
}
_OTHER: dict[str, Callable[..., Any]] = {
    "where": _where,
    "rsqrt": lambda x, out=None: np.reciprocal(np.sqrt(x), out),
    "trunc_divide": lambda x, y, out=None: np.trunc(x / y, out),
    "maximum": lambda x, y, out=None: np.maximum(x, y, out=out),
    "minimum": lambda x, y, out=None: np.minimum(x, y, out=out),
}


def function_for(node: Expr) -> Callable[..., Any]:
    if node.dtype.is_integer and node.kind in _INTEGER:
        return _INTEGER[node.kind]
    if node.kind in _SCIPY_NAMES:
        import scipy.special

        return getattr(scipy.special, _SCIPY_NAMES[node.kind])
    return _OTHER.get(node.kind) or getattr(np, _NUMPY_NAMES.get(node.kind, node.kind))
