"""Whether a device's result is close enough to the reference's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from phisdk.core.dtype import DataType, Kind
from phisdk.core.errors import InvalidArgumentError
from phisdk.dispatch.op import Op

_T = TypeVar("_T")
Array = NDArray[Any]


class Tolerance(NamedTuple):
    """An element may be off by `rtol * |expected| + atol * scale`. See `scale_of`."""

    rtol: float
    atol: float

    @classmethod
    def of(cls, pair: Any) -> Tolerance:
        is_pair = isinstance(pair, (tuple, list)) and len(pair) == 2
        if not is_pair or not all(isinstance(x, Real) and float(x) >= 0 for x in pair):
            raise InvalidArgumentError(
                f"a tolerance is (rtol, atol), both at least 0, not {pair!r}"
            )
        return cls(*map(float, pair))


TOLERANCES = {
    DataType.float8_e5m2: Tolerance(0.26, 0.26),
    DataType.float8_e4m3fn: Tolerance(0.13, 0.13),
    DataType.bfloat16: Tolerance(1.6e-2, 1.6e-2),
    DataType.float16: Tolerance(2e-3, 2e-3),
    DataType.float32: Tolerance(2e-5, 2e-5),
    DataType.float64: Tolerance(1e-10, 1e-10),
}


def declared(table: Mapping[str, _T], op: str, dtype: str) -> _T | None:
    """A backend's most specific entry: for "op/dtype", else the op, else the dtype."""
    entries = {"".join(str(key).lower().split()): value for key, value in table.items()}
    return next((entries[key] for key in (f"{op}/{dtype}", op, dtype) if key in entries), None)


def tolerance_for(
    table: Mapping[str, tuple[float, float]], ops: Iterable[str], dtype: DataType
) -> Tolerance:
    """The loosest that `table` declares for any of `ops`. Integers are always exact."""
    if dtype.kind < Kind.FLOAT:
        return Tolerance(0, 0)
    found = [pair for op in ops if (pair := declared(table, op, dtype.name))]
    return Tolerance(*map(max, zip(*found, strict=True))) if found else TOLERANCES[dtype.real]


def scale_of(op: Op, inputs: Sequence[Array], expected: Array) -> float:
    """The size of the terms behind a result, to which its rounding error is proportional."""
    floats = [x for x in inputs if x.size and DataType(x.dtype).kind >= Kind.FLOAT]
    terms = min([1.0, *(float(_finite_sizes(x).max(initial=0)) for x in floats)])
    sizes = _finite_sizes(expected)
    with np.errstate(all="ignore"):
        typical = math.sqrt(np.square(sizes).sum() / max(sizes.size, 1))
    if op.pointwise:
        return max(terms, min(typical, 1))
    count = max((x.size for x in floats), default=1) / max(expected.size, 1)
    return max(typical, terms * math.sqrt(max(count, 1)))


def difference(actual: Array, expected: Array, tolerance: Tolerance, scale: float = 1) -> str:
    """How two arrays of one shape differ; empty if they agree."""
    if actual.tobytes() == expected.tobytes():
        return ""
    if DataType(expected.dtype).kind < Kind.FLOAT:
        if expected.dtype == bool:  # As bytes, so that a bool stored as 2 is caught.
            actual, expected = actual.view(np.uint8), expected.view(np.uint8)
        wrong, allowed, digits = actual != expected, "", "d"
    else:
        actual, expected = _widened(actual), _widened(expected)
        with np.errstate(all="ignore"):
            wrong = ~np.isclose(actual, expected, tolerance.rtol, tolerance.atol * scale, True)
        allowed, digits = f" (rtol {tolerance.rtol:g}, atol {tolerance.atol * scale:.2g})", ".9g"
    if not wrong.any():
        return ""
    first = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    return (
        f"{wrong.sum():,} of {wrong.size:,} elements differ{allowed}; "
        f"at {list(first)} got {actual[first]:{digits}}, expected {expected[first]:{digits}}"
    )


def _widened(array: Array) -> Array:
    with np.errstate(all="ignore"):
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _finite_sizes(array: Array) -> Array:
    sizes = np.abs(_widened(array).ravel())
    return sizes[np.isfinite(sizes)]
