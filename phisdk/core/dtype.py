"""Element types, and PyTorch's rules for combining them."""

from __future__ import annotations

import enum
import re
from functools import cached_property
from typing import Any

import numpy as np

from phisdk.core.errors import DTypeError


class Kind(enum.IntEnum):
    """Categories in promotion order."""

    BOOL = 0
    INTEGER = 1
    FLOAT = 2
    COMPLEX = 3


_KINDS = {"b": Kind.BOOL, "u": Kind.INTEGER, "i": Kind.INTEGER, "c": Kind.COMPLEX}


class DataType(enum.Enum):
    """PHI's 14 element types. `DataType(x)` accepts a name, a NumPy dtype or a torch dtype."""

    bool = "bool"
    uint8 = "uint8"
    int8 = "int8"
    int16 = "int16"
    int32 = "int32"
    int64 = "int64"
    float8_e4m3fn = "float8_e4m3fn"
    float8_e5m2 = "float8_e5m2"
    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"
    float64 = "float64"
    complex64 = "complex64"
    complex128 = "complex128"

    def __init__(self, name: Any) -> None:
        bits = re.search(r"\d+", name)
        self.itemsize: int = int(bits[0]) // 8 if bits else 1
        self.kind: Kind = Kind.FLOAT if "float" in name else _KINDS[name[0]]
        self.is_float = self.kind is Kind.FLOAT
        self.is_integer = self.kind is Kind.INTEGER
        self.is_complex = self.kind is Kind.COMPLEX

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if hasattr(np, self.name):
            return np.dtype(self.name)
        import ml_dtypes  # It can take several times as long to import as NumPy.

        return np.dtype(getattr(ml_dtypes, self.name))

    # Enum's own hash is a Python call, too slow for plan keys.
    __hash__ = object.__hash__

    @classmethod
    def _missing_(cls, value: object) -> DataType:
        if isinstance(value, type):
            name = {float: "float32", int: "int64", complex: "complex64"}.get(value, value.__name__)
        else:
            name = value.name if isinstance(value, np.dtype) else str(value)
        name = name.strip().lower().removeprefix("torch.")
        found = cls.__members__.get(_ALIASES.get(name, name))
        if found is None:
            raise DTypeError(f"unknown dtype {value!r}; use one of {', '.join(cls.__members__)}")
        return found

    @property
    def compute(self) -> DataType:
        """The type that arithmetic runs in: float32 for the narrower floats."""
        return DataType.float32 if self.is_float and self.itemsize < 4 else self

    @property
    def real(self) -> DataType:
        return _REAL.get(self, self)

    @property
    def limits(self) -> tuple[Any, Any]:
        """The identities of max and min: the infinities, or the ends of the integer range."""
        if self.kind >= Kind.FLOAT:
            return -np.inf, np.inf
        if self.is_integer:
            return int(np.iinfo(self.numpy).min), int(np.iinfo(self.numpy).max)
        return False, True

    def __str__(self) -> str:
        return self.name

    __repr__ = __str__


_ALIASES = {
    "half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32",
    "fp32": "float32", "double": "float64", "fp64": "float64", "short": "int16",
    "int": "int32", "long": "int64",
}  # fmt: skip
_REAL = {DataType.complex64: DataType.float32, DataType.complex128: DataType.float64}

FLOAT8 = (DataType.float8_e4m3fn, DataType.float8_e5m2)
FLOATS = (DataType.float16, DataType.bfloat16, DataType.float32, DataType.float64)
INTEGERS = tuple(dtype for dtype in DataType if dtype.is_integer)
COMPLEX = (DataType.complex64, DataType.complex128)
REALS = (DataType.bool, *INTEGERS, *FLOATS)

# PHI's storage tables for each kind of device.
CUSTOM_DTYPES = REALS
XPU_DTYPES = (*REALS, DataType.complex64)
ALL_DTYPES = tuple(DataType)

DEFAULTS = {
    Kind.BOOL: DataType.bool,
    Kind.INTEGER: DataType.int64,
    Kind.FLOAT: DataType.float32,
    Kind.COMPLEX: DataType.complex64,
}


def promote_types(a: DataType, b: DataType) -> DataType:
    """`torch.promote_types`."""
    if a is b:
        return a
    if a in FLOAT8 or b in FLOAT8:
        raise DTypeError(f"float8 types do not promote: cast {a} or {b} first")
    low, high = sorted((a, b), key=lambda dtype: (dtype.kind, dtype.itemsize))
    if high.is_complex and low is DataType.float64:
        return DataType.complex128
    if {a, b} == {DataType.uint8, DataType.int8}:
        return DataType.int16
    if {a, b} == {DataType.float16, DataType.bfloat16}:
        return DataType.float32
    return high


def wider_types(dtype: DataType) -> list[DataType]:
    """Types of the same kind that hold every value of `dtype`, narrowest first."""
    return [w for w in DataType if w.kind is dtype.kind and w.itemsize > dtype.itemsize]
