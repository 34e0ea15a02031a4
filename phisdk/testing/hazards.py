"""Small inputs on which real backends have gone wrong, and that random samples would miss."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf, nan
from typing import Any

from phisdk.core.dtype import FLOATS, INTEGERS, REALS, DataType
from phisdk.dispatch.op import Op
from phisdk.dispatch.samples import Data, Sample
from phisdk.testing.cases import Case, arguments_of

_LONG = (DataType.int64,)
_WIDE = (DataType.float32, DataType.float64)
_NARROW = (DataType.float16, DataType.bfloat16)
_SIGNED = tuple(dtype for dtype in INTEGERS if dtype is not DataType.uint8)


@dataclass(frozen=True)
class _Values(Data):
    values: tuple[Any, ...] = ()


def _of(*values: Any, shape: Any = None, dtype: DataType | None = None) -> Data:
    return _Values(shape or (len(values),), dtype=dtype, values=values)


def _at(*positions: int, shape: Any = None) -> Data:
    return _of(*positions, shape=shape, dtype=DataType.int64)


_DIVISIONS = "floor_divide trunc_divide remainder fmod"
_EXTREMES = "amax amin argmax argmin"
_SOFTMAXES = "softmax log_softmax logsumexp"
_ATTENTION = "scaled_dot_product_attention"

_HEADS = [Data((1, 2, 2, 16), -1, 1)] * 3
_HIDDEN_ROW = _of(0, 0, 1, 0, shape=(2, 2), dtype=DataType.bool)
_TINY = _of(-1e-7, 0, 2e-7)
_ONES = _of(1, shape=(2, 4100))
_FAR_FROM_ZERO = _of(4096, 4097, 4098, 4099)
_BEYOND_FLOAT = 2**53 + 1
_BEYOND_TF32 = 1 + 2**-12
_IDENTITY = _of(1, *[0] * 32, shape=(32, 32))
_FILTERS = _of(1, shape=(16, 16, 1, 1))
_ALL_AT_ZERO = (_at(0, shape=(100,)), _of(1, shape=(100,)))

# Ops, what is at stake, dtypes, and one call or several in a row.
_HAZARDS: list[tuple[str, str, tuple[DataType, ...], Sample | list[Sample]]] = [
    ("clamp", "a fraction promotes integers", INTEGERS, Sample(_of(0, 1), 0.1)),
    ("mul div", "a number keeps its precision", _NARROW, Sample(_of(1e-3, 0.5), 1e5)),
    ("add sub mul eq maximum", "an exact number", _LONG, Sample(_of(1, 2**53), _BEYOND_FLOAT)),
    ("full", "an exact number", _LONG, Sample((3,), _BEYOND_FLOAT, DataType.int64)),
    (_DIVISIONS, "signs", _SIGNED + FLOATS, Sample(_of(-7, 7, -7, 7), _of(2, -2, -2, 2))),
    (_DIVISIONS, "division by zero", INTEGERS, Sample(_of(7, 7), _of(1, 0))),
    (_EXTREMES, "NaN wins", FLOATS, Sample(_of(1, nan, 3, nan))),
    (_EXTREMES, "all infinite", FLOATS, Sample(_of(-inf, inf, shape=(3, 2)), 0)),
    ("argmax argmin", "the first of equals", REALS, Sample(_of(1, 0, shape=(300,)))),
    ("argsort sort", "NaN sorts last", FLOATS, Sample(_of(1, nan, 3, -inf, inf, nan, 0, -0.0), 0)),
    ("argsort sort", "equals keep their order", REALS, Sample(_of(1, 0, shape=(70,)), 0, True)),
    (_SOFTMAXES, "large inputs", FLOATS, Sample(_of(1000, 1008), 0)),
    (_SOFTMAXES, "masked inputs", FLOATS, Sample(_of(-inf, 1, -inf, -inf, shape=(2, 2)), 1)),
    ("log_softmax", "no underflow", FLOATS, Sample(_of(0, -200), 0)),
    ("expm1 log1p tanh sinh asinh atanh", "near zero", FLOATS[1:], Sample(_of(1e-7, -1e-7, 3e-8))),
    ("var std", "a large mean", _WIDE, Sample(_FAR_FROM_ZERO)),
    ("layer_norm", "a large mean", _WIDE, Sample(_FAR_FROM_ZERO, 4)),
    (_ATTENTION, "a fully masked row", FLOATS, Sample(*_HEADS, _HIDDEN_ROW)),
    (_ATTENTION, "a row of -inf", FLOATS, Sample(*_HEADS, _of(-inf, -inf, 0, 1, shape=(2, 2)))),
    ("sum mean cumsum", "a wide accumulator", REALS, Sample(_ONES, 1)),
    ("matmul", "a wide accumulator", FLOATS, Sample(_ONES, _of(1, shape=(4100, 2)))),
    ("vector_norm", "wide squares", _NARROW, Sample(_of(300, -300))),
    ("layer_norm rms_norm", "wide squares", _NARROW, Sample(_of(300, -300), 2)),
    ("matmul", "no TF32", _WIDE, Sample(_of(_BEYOND_TF32, shape=(32, 32)), _IDENTITY)),
    ("conv2d", "no TF32", _WIDE, Sample(_of(_BEYOND_TF32, shape=(1, 16, 4, 4)), _FILTERS)),
    ("scatter_", "duplicates add up", REALS, Sample(_of(0, 0), 0, *_ALL_AT_ZERO, True)),
    ("gather index_select", "an index too large", REALS, Sample((5,), 0, _at(0, 5))),
    ("gather index_select", "a negative index", REALS, Sample((5,), 0, _at(-1, 0))),
    ("gather", "an index past 2**32", REALS, Sample((5,), 0, _at(2**32, 0))),
    ("embedding", "an index too large", REALS, Sample(_at(0, 3), (3, 4))),
    ("embedding", "a negative index", REALS, Sample(_at(0, -1), (3, 4))),
    ("scatter_", "an index too large", REALS, Sample((5,), 0, _at(0, 5), (2,))),
    ("clamp maximum add", "close numbers", _WIDE, [Sample(_TINY, 0.0), Sample(_TINY, 1e-7)]),
    ("leaky_relu", "close attributes", _WIDE, [Sample(_TINY, 0.5), Sample(_TINY, 0.504)]),
    ("sum amax softmax cumsum", "another axis", REALS, [Sample((6, 6), 0), Sample((6, 6), 1)]),
]


def hazards(op: Op, dtype: DataType) -> Iterator[Case]:
    for names, label, dtypes, samples in _HAZARDS:
        if dtype in dtypes and op.name in names.split():
            calls = samples if isinstance(samples, list) else [samples]
            yield Case(label, [arguments_of(sample, op, dtype) for sample in calls])
