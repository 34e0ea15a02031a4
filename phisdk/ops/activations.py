"""Activation functions."""

from __future__ import annotations

import math

from phisdk.dispatch.samples import Data, Sample
from phisdk.ops import scalar as s
from phisdk.ops._declare import FLOAT, REAL_NUMERIC, pointwise, require
from phisdk.ops.scalar import Expr


@pointwise(REAL_NUMERIC)
def relu(x: Expr) -> Expr:
    """max(x, 0)."""
    return s.maximum(x, 0)


@pointwise(floats=True)
def sigmoid(x: Expr) -> Expr:
    """1 / (1 + exp(-x))."""
    return s.sigmoid(x)


@pointwise(FLOAT)
def silu(x: Expr) -> Expr:
    """x * sigmoid(x)."""
    return x / (1 + s.exp(-x))


@pointwise(FLOAT, samples=[Sample((3, 67)), Sample(Data((3, 67), -14, 14), approximate="tanh")])
def gelu(x: Expr, approximate: str = "none") -> Expr:
    """x times the normal distribution's CDF, exactly or by the "tanh" approximation."""
    require(approximate in ("none", "tanh"), f"approximate is none or tanh, not {approximate!r}")
    if approximate == "none":
        return 0.5 * x * (1 + s.erf(x * math.sqrt(0.5)))
    return 0.5 * x * (1 + s.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


@pointwise(FLOAT, samples=[Sample((3, 67)), Sample((9,), 0.2)])
def leaky_relu(x: Expr, negative_slope: float = 0.01) -> Expr:
    """x, scaled where it is negative."""
    return s.where(x > 0, x, x * negative_slope)


@pointwise(FLOAT, samples=[Sample((3, 67)), Sample((9,), 0.5)])
def elu(x: Expr, alpha: float = 1.0) -> Expr:
    """x, or alpha * (exp(x) - 1) where it is negative."""
    return s.where(x > 0, x, alpha * s.expm1(x))


@pointwise(FLOAT, samples=[Sample((3, 67)), Sample((9,), 2.0, 3.0)])
def softplus(x: Expr, beta: float = 1.0, threshold: float = 20.0) -> Expr:
    """log(1 + exp(beta * x)) / beta, or x past the threshold."""
    return s.where(x * beta > threshold, x, s.log1p(s.exp(x * beta)) / beta)
