"""Exponentials, logarithms, trigonometry and special functions. Integers become float32."""

from __future__ import annotations

from typing import Any

from phisdk.dispatch.entry import OpFunction
from phisdk.ops import scalar as s
from phisdk.ops._declare import FLOAT, INEXACT, pointwise
from phisdk.ops.scalar import Expr

_POSITIVE, _UNIT = (0.1, 8), (-0.95, 0.95)


def _unary(name: str, doc: str, kinds: Any = INEXACT, **options: Any) -> OpFunction:
    def body(x: Expr) -> Expr:
        return s.call(name, x)

    body.__name__, body.__doc__ = name, doc
    return pointwise(kinds, floats=True, **options)(body)


exp = _unary("exp", "e to the power x.", primitive=True)
exp2 = _unary("exp2", "2 to the power x.")
expm1 = _unary("expm1", "exp(x) - 1, accurate near zero.")
log = _unary("log", "The natural logarithm.", domain=_POSITIVE, primitive=True)
log2 = _unary("log2", "The logarithm to base 2.", domain=_POSITIVE)
log10 = _unary("log10", "The logarithm to base 10.", domain=_POSITIVE)
log1p = _unary("log1p", "log(1 + x), accurate near zero.", domain=(-0.9, 8))
sqrt = _unary("sqrt", "The square root.", domain=_POSITIVE, primitive=True)
rsqrt = _unary("rsqrt", "1 / sqrt(x).", domain=_POSITIVE)
sin = _unary("sin", "The sine.", primitive=True)
cos = _unary("cos", "The cosine.", primitive=True)
tan = _unary("tan", "The tangent.", domain=(-1.4, 1.4))
asin = _unary("asin", "The inverse sine.", domain=_UNIT)
acos = _unary("acos", "The inverse cosine.", domain=_UNIT)
atan = _unary("atan", "The inverse tangent.")
sinh = _unary("sinh", "The hyperbolic sine.")
cosh = _unary("cosh", "The hyperbolic cosine.")
tanh = _unary("tanh", "The hyperbolic tangent.", primitive=True)
asinh = _unary("asinh", "The inverse hyperbolic sine.")
acosh = _unary("acosh", "The inverse hyperbolic cosine.", domain=(1.1, 8))
atanh = _unary("atanh", "The inverse hyperbolic tangent.", domain=_UNIT)
erf = _unary("erf", "The error function.", FLOAT, primitive=True)
erfc = _unary("erfc", "1 - erf(x).", FLOAT)
lgamma = _unary("lgamma", "log |gamma(x)|.", FLOAT, domain=(3, 12))
