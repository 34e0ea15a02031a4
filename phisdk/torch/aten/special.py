"""Special functions that initialisers and distributions need, from elementary ones."""

from __future__ import annotations

import math

from phisdk.ops import scalar as s
from phisdk.ops.scalar import Expr
from phisdk.torch.aten._elementwise import elementwise

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
"""B2, B4, ... B14."""
_SHIFT = 10


@elementwise("digamma", floats=True)
def digamma(x: Expr) -> Expr:
    """The asymptotic series ten steps further out, reflected for negative arguments."""
    z = s.where(x < 0, 1 - x, x)
    far = z + _SHIFT
    series: Expr | float = 0.0
    for order, coefficient in reversed(list(enumerate(_BERNOULLI, 1))):
        series = (series + coefficient / (2 * order)) / (far * far)
    value = s.log(far) - 0.5 / far - series
    for step in reversed(range(_SHIFT)):
        value = value - 1 / (z + step if step else z)
    turn = x - s.round(x)
    pole = s.where(turn.eq(0), math.nan, math.pi / s.call("tan", math.pi * turn))
    return s.where(x < 0, value - pole, value)


@elementwise("erfinv", floats=True)
def erfinv(x: Expr) -> Expr:
    """Winitzki's approximation, then Halley's steps, which each triple the correct digits."""
    size, a = abs(x), 0.147
    log = s.log1p(-size) + s.log1p(size)
    log = s.where(size < 0.5, s.log1p(-size * size), log)
    half = 2 / (math.pi * a) + log / 2
    root = s.sqrt(-log / a / (s.sqrt(half * half - log / a) + half))
    for _ in range(1 + x.dtype.itemsize // 4):
        error = s.where(size < 0.5, s.erf(root) - size, (1 - size) - s.call("erfc", root))
        step = error * (math.sqrt(math.pi) / 2) * s.exp(root * root)
        root = root - step / (1 + root * step)
    root = s.where(size.eq(1), math.inf, root)
    return s.where(s.signbit(x), -root, root)
