"""The combiners of PyTorch's reductions."""

from __future__ import annotations

from functools import cache

from phisdk.core.dtype import DataType
from phisdk.ir.expr import Expr
from phisdk.ir.statements import Combiner
from phisdk.ir.tiles import literal

_STEPS = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}
_ON_BOOLS = {"sum": "amax", "prod": "amin"}
_LOGICAL = {"amax": "bitwise_or", "amin": "bitwise_and"}


@cache
def combiner_for(reduction: str, dtype: DataType) -> Combiner:
    step = _STEPS[reduction]
    if dtype is DataType.bool:
        reduction = _ON_BOOLS.get(reduction, reduction)
        step = _LOGICAL[reduction]
    lowest, highest = dtype.limits
    identity = {"sum": 0, "prod": 1, "amax": lowest, "amin": highest}[reduction]
    result = Expr(step, dtype, tuple(Combiner.arguments([dtype])))
    return Combiner((result,), (literal(identity, dtype),), reduction)
