"""The functions that expressions are written with."""

from __future__ import annotations

from functools import partial

from phisdk.ir.expr import Expr, call, where

exp, expm1 = partial(call, "exp"), partial(call, "expm1")
log, log1p = partial(call, "log"), partial(call, "log1p")
sqrt, rsqrt = partial(call, "sqrt"), partial(call, "rsqrt")
sin, cos, atan2 = partial(call, "sin"), partial(call, "cos"), partial(call, "atan2")
tanh, erf = partial(call, "tanh"), partial(call, "erf")
floor, ceil = partial(call, "floor"), partial(call, "ceil")
trunc, round = partial(call, "trunc"), partial(call, "round")
pow, fmod = partial(call, "pow"), partial(call, "fmod")
trunc_divide, floor_divide = partial(call, "trunc_divide"), partial(call, "floor_divide")
remainder = partial(call, "remainder")
maximum, minimum = partial(call, "maximum"), partial(call, "minimum")
sum, prod = partial(call, "sum"), partial(call, "prod")
amax, amin = partial(call, "amax"), partial(call, "amin")


def isnan(x: Expr) -> Expr:
    return x.ne(x)


def isinf(x: Expr) -> Expr:
    return abs(x).eq(float("inf"))


def signbit(x: Expr) -> Expr:
    """Also true of -0.0, which only division tells from 0.0."""
    return (x < 0) | (1 / x < 0) if x.dtype.is_float else x < 0


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


def logaddexp(x: Expr, y: Expr) -> Expr:
    total = maximum(x, y) + log1p(exp(-abs(x - y)))
    return where(isinf(x) & x.eq(y), x, total)
