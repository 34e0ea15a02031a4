"""Each intrinsic beyond the primitives, in simpler ones, for targets that lack it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from phisdk.core.dtype import Kind
from phisdk.ir import functions as s
from phisdk.ir.expr import Expr, call, rewrite, where

INF = math.inf


def _signed(magnitude: Expr, like: Expr) -> Expr:
    return where(s.signbit(like), -magnitude, magnitude)


def _not(x: Expr) -> Expr:
    return x ^ (True if x.dtype.kind is Kind.BOOL else -1)


def _reversed_order(x: Expr) -> Expr:
    """Negation would overflow at the most negative integer."""
    return -x if x.dtype.is_float else ~x


def _left_shift(x: Expr, by: Expr) -> Expr:
    inside = (by >= 0) & (by < 8 * x.dtype.itemsize)
    return where(inside, x * s.pow(2, where(inside, by, 0)), 0)


def _round(x: Expr) -> Expr:
    low = s.floor(x)
    is_odd = (s.floor(low * 0.5) * 2).ne(low)
    up = (x - low > 0.5) | ((x - low).eq(0.5) & is_odd)
    return where(up, low + 1, low)


def _crosses_zero(rest: Expr, y: Expr) -> Expr:
    return rest.ne(0) & ((rest < 0) ^ (y < 0))


def _remainder(x: Expr, y: Expr) -> Expr:
    rest = s.fmod(x, y)
    return where(_crosses_zero(rest, y), rest + y, rest)


def _floor_divide(x: Expr, y: Expr) -> Expr:
    rest = s.fmod(x, y)
    down = _crosses_zero(rest, y).to(x.dtype)
    if not x.dtype.is_float:
        return s.trunc_divide(x, y) - down
    # floor(x / y) is one too high where the quotient rounds up to an integer.
    return where(y.eq(0), x / y, s.round((x - rest) / y - down))


def _expm1(x: Expr) -> Expr:
    """Dividing by log(exp(x)) instead of x cancels the rounding error of exp."""
    grown = s.exp(x)
    near_zero = where(grown.eq(1), x, (grown - 1) * x / s.log(grown))
    return where(abs(x) < 0.5, near_zero, grown - 1)


def _log1p(x: Expr) -> Expr:
    total = 1 + x
    return where(total.eq(1) | x.eq(INF), x, s.log(total) * (x / (total - 1)))


def _atan_within_one(x: Expr) -> Expr:
    """A rational guess, then steps that each triple the number of correct digits."""
    angle = x / (1 + 0.28 * x * x)
    for _ in range(x.dtype.itemsize // 4):
        sine, cosine = s.sin(angle), s.cos(angle)
        angle = angle + (x * cosine - sine) / (cosine + x * sine)
    return angle


def _atan2(y: Expr, x: Expr) -> Expr:
    low, high = s.minimum(abs(x), abs(y)), s.maximum(abs(x), abs(y))
    angle = _atan_within_one(where(high.eq(0), 0, where(low.eq(INF), 1, low / high)))
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return _signed(where(s.signbit(x), math.pi - angle, angle), y)


def _sinh(x: Expr) -> Expr:
    if x.dtype.is_complex:
        return 0.5 * (s.exp(x) - s.exp(-x))
    less_one, half = s.expm1(abs(x)), s.exp(0.5 * abs(x))
    small = 0.5 * (less_one + less_one / (less_one + 1))
    return _signed(where(abs(x) < 20, small, 0.5 * half * half), x)


def _cosh(x: Expr) -> Expr:
    # In halves, since exp(x) overflows a little before the result does.
    up, down = s.exp(0.5 * x), s.exp(-0.5 * x)
    return 0.5 * up * up + 0.5 * down * down


def _asinh(x: Expr) -> Expr:
    size = abs(x)
    small = s.log1p(size + size * size / (1 + s.sqrt(1 + size * size)))
    return _signed(where(size > 1e8, s.log(size) + math.log(2), small), x)


def _acosh(x: Expr) -> Expr:
    small = s.log1p(x - 1 + s.sqrt(x - 1) * s.sqrt(x + 1))
    return where(x > 1e8, s.log(x) + math.log(2), small)


def _lgamma(x: Expr) -> Expr:
    """Stirling's series eight steps further out, reflected for negative arguments."""
    z = where(x < 0, 1 - x, x)
    shifted = where(z < 8, z + 8, z)
    steps = where(z < 8, math.prod((z + i for i in range(1, 8)), start=z), 1)
    series: Expr | float = 0.0
    for coefficient in (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12):
        series = series / (shifted * shifted) + coefficient
    positive = (shifted - 0.5) * s.log(shifted) - shifted + 0.5 * math.log(2 * math.pi)
    positive = positive + series / shifted - s.log(steps)
    reflected = s.log(math.pi / abs(s.sin(math.pi * (x - s.round(x))))) - positive
    return where(s.isinf(x), INF, where(x < 0, reflected, positive))


EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "neg": lambda x: x * -1,
    "sub": lambda x, y: x + -y,
    "abs": lambda x: where(x <= 0, 0 - x, x),
    "le": lambda x, y: (x < y) | x.eq(y),
    "ne": lambda x, y: ~x.eq(y),
    "minimum": lambda x, y: _reversed_order(s.maximum(_reversed_order(x), _reversed_order(y))),
    "amin": lambda x: _reversed_order(s.amax(_reversed_order(x))),
    "bitwise_not": _not,
    "bitwise_or": lambda x, y: x ^ y ^ (x & y),
    "bitwise_left_shift": _left_shift,
    "ceil": lambda x: -s.floor(-x),
    "trunc": lambda x: where(x < 0, s.ceil(x), s.floor(x)),
    "round": _round,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "rsqrt": lambda x: 1 / s.sqrt(x),
    "exp2": lambda x: s.pow(2, x),
    "expm1": _expm1,
    "log1p": _log1p,
    "log2": lambda x: s.log(x) / math.log(2),
    "log10": lambda x: s.log(x) / math.log(10),
    "tan": lambda x: s.sin(x) / s.cos(x),
    "atan2": _atan2,
    "atan": lambda x: s.atan2(x, 1),
    "asin": lambda x: s.atan2(x, s.sqrt((1 - x) * (1 + x))),
    "acos": lambda x: s.atan2(s.sqrt((1 - x) * (1 + x)), x),
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: 0.5 * (s.log1p(x) - s.log1p(-x)),
    "erfc": lambda x: 1 - call("erf", x),
    "lgamma": _lgamma,
}


def expand(roots: Iterable[Expr], supported: Callable[[Expr], bool]) -> tuple[Expr, ...]:
    """`roots` without the intrinsics that are not `supported` and have an expansion."""

    def change(node: Expr) -> Expr:
        if node.kind not in EXPANSIONS or supported(node):
            return node
        return expand([EXPANSIONS[node.kind](*node.args)], supported)[0]

    return rewrite(roots, change)
