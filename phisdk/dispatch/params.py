"""An op's parameters, read from its annotations, and the cleaning of what users pass for them."""

from __future__ import annotations

import enum
import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from phisdk.core.dtype import DataType
from phisdk.core.errors import DTypeError, InvalidArgumentError, PhiError
from phisdk.core.host import borrow
from phisdk.core.layout import DataLayout
from phisdk.core.meta import NUMBERS, TensorMeta
from phisdk.core.place import Place
from phisdk.core.shapes import Shape
from phisdk.core.tensor import Tensor

# Inference sees metas. A decomposition sees data, and uses the second name in each pair.
Input: TypeAlias = TensorMeta
Inputs: TypeAlias = Sequence[TensorMeta]
Tensors: TypeAlias = Sequence[Tensor]
Operand: TypeAlias = TensorMeta
"""A tensor or a Python number."""
Value: TypeAlias = Tensor | bool | int | float | complex
Operands: TypeAlias = Sequence[TensorMeta]
Scalar: TypeAlias = Any
"""A number that changes between calls without a new plan. A one-element tensor is read."""
Dim: TypeAlias = int
"""A dimension of the first input; arrives non-negative."""
Dims: TypeAlias = Shape
"""Dimensions of the first input; arrive sorted, and none means all."""
Ints: TypeAlias = Shape
"""PHI's IntArray: an integer, a list of integers or one-element tensors, or a tensor."""


class Role(enum.Enum):
    TENSOR = enum.auto()
    OPERAND = enum.auto()
    SCALAR = enum.auto()
    ATTRIBUTE = enum.auto()


_ROLES = {
    "Input": Role.TENSOR, "Tensor": Role.TENSOR, "Inputs": Role.TENSOR, "Tensors": Role.TENSOR,
    "Operand": Role.OPERAND, "Value": Role.OPERAND, "Operands": Role.OPERAND, "Scalar": Role.SCALAR,
    "Expr": Role.OPERAND, "ScalarExpr": Role.SCALAR,
}  # fmt: skip
REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True)
class Param:
    name: str
    type: str
    optional: bool
    default: Any
    keyword_only: bool

    @classmethod
    def parse(cls, parameter: inspect.Parameter) -> Param:
        name = str(parameter.annotation).removesuffix(" | None")
        optional = name != parameter.annotation
        keyword_only = parameter.kind is parameter.KEYWORD_ONLY
        return cls(parameter.name, name, optional, parameter.default, keyword_only)

    @property
    def role(self) -> Role:
        return _ROLES.get(self.type, Role.ATTRIBUTE)

    @property
    def is_list(self) -> bool:
        return self.type in ("Inputs", "Tensors", "Operands")

    def clean(self, value: Any, op: str) -> Any:
        """`value` in the one form that the rest of dispatch expects; itself if it already is."""
        if value is None and self.optional:
            return None
        try:
            if not self.is_list:
                return self._clean_one(value)
            if not isinstance(value, (list, tuple)):
                raise TypeError
            items = [self._clean_one(item) for item in value]
            return value if all(map(operator.is_, items, value)) else items
        except PhiError as error:
            raise type(error)(f"{op}: argument {self.name!r}: {error}") from None
        except (TypeError, OverflowError):
            expected = _EXPECTED.get(self.type, self.type)
            raise DTypeError(
                f"{op}: argument {self.name!r} must be {expected}, not {_describe(value)}"
            ) from None

    def _clean_one(self, value: Any) -> Any:
        role = self.role
        if role is Role.ATTRIBUTE:
            return _ATTRIBUTES.get(self.type, self._instance)(value)
        if isinstance(value, np.ndarray):
            value = borrow(value)
        if isinstance(value, Tensor) and role is not Role.SCALAR:
            return value
        if role is Role.TENSOR:
            raise TypeError
        return number(value)

    def _instance(self, value: Any) -> Any:
        if type(value).__name__ != self.type:
            raise TypeError
        return value


def number(value: Any) -> Any:
    """A plain Python number. Reading one from a device waits for it."""
    if isinstance(value, (Tensor, np.generic)):
        value = value.item()
    kind = next((kind for kind in NUMBERS if isinstance(value, kind)), None)
    if kind is None:
        raise TypeError
    if kind is int and not -(2**63) <= value < 2**63:
        raise InvalidArgumentError(f"{value} does not fit in int64")
    return value if type(value) is kind else kind(value)


def _integer(value: Any) -> int:
    return operator.index(number(value))


def _integers(value: Any) -> Shape:
    if isinstance(value, (Tensor, np.ndarray)):
        value = value.tolist()
    return tuple(map(_integer, value if isinstance(value, (list, tuple, range)) else [value]))


def _flag(value: Any) -> bool:
    return bool(_integer(value))


def _word(value: Any) -> str:
    return str.strip(value).lower()


def _hashable(value: Any) -> Any:
    hash(value)
    return value


def _describe(value: Any) -> str:
    return repr(value.meta) if isinstance(value, Tensor) else type(value).__name__


_ATTRIBUTES: dict[str, Callable[[Any], Any]] = {
    "int": _integer,
    "Dim": _integer,
    "Dims": _integers,
    "Ints": _integers,
    "float": lambda value: float(number(value)),
    "bool": _flag,
    "str": _word,
    "DataType": DataType,
    "DataLayout": DataLayout,
    "Place": Place,
    "Hashable": _hashable,
}
_EXPECTED = {
    **dict.fromkeys(["Input", "Tensor"], "a tensor"),
    **dict.fromkeys(["Inputs", "Tensors"], "a list of tensors"),
    **dict.fromkeys(["Operand", "Value", "Expr"], "a tensor or a number"),
    **dict.fromkeys(["Dims", "Ints"], "integers"),
    "Operands": "a list of tensors or numbers",
    **dict.fromkeys(["Scalar", "ScalarExpr"], "a number"),
    "Dim": "int",
}
