"""Tensors with more structure: ragged batches and sparse rows."""

from __future__ import annotations

import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Self

from phisdk.core.errors import DTypeError, InvalidArgumentError
from phisdk.core.shapes import Shape
from phisdk.core.tensor import Tensor

LoD = tuple[Shape, ...]


class Variable(ABC):
    """One dense tensor, and metadata that transforms of the tensor leave alone."""

    tensor: Tensor

    @abstractmethod
    def with_tensor(self, tensor: Tensor) -> Self:
        """The same metadata around other data."""

    @abstractmethod
    def signature(self) -> dict[str, Any]:
        """What must match between two variables that are used together, in checking order."""

    def to(self, place: Any = None, dtype: Any = None) -> Self:
        return self.with_tensor(self.tensor.to(place, dtype))


class LoDTensor(Variable):
    """Sequences laid end to end along dimension 0.

    `lod` holds one list of offsets for each level of nesting; the last level indexes rows.
    """

    def __init__(self, tensor: Tensor, lod: Iterable[Iterable[int]]) -> None:
        try:
            self.lod: LoD = tuple(tuple(map(operator.index, level)) for level in lod)
        except TypeError:
            raise DTypeError(f"a LoD is a list of lists of integers, not {lod!r}") from None
        self.tensor = _check_tensor(tensor)
        if not self.lod:
            raise InvalidArgumentError("a LoD needs at least one level of offsets")
        ends = [len(level) - 1 for level in self.lod[1:]] + [tensor.shape[0]]
        for level, end in zip(self.lod, ends, strict=True):
            if level[:1] != (0,) or level[-1] != end or list(level) != sorted(level):
                raise InvalidArgumentError(f"LoD offsets must rise from 0 to {end}, not {level}")

    @classmethod
    def from_lengths(cls, tensor: Tensor, lengths: Iterable[int]) -> LoDTensor:
        return cls(tensor, [itertools.accumulate(lengths, initial=0)])

    @property
    def lengths(self) -> Shape:
        """The length of each innermost sequence."""
        return tuple(end - start for start, end in itertools.pairwise(self.lod[-1]))

    def with_tensor(self, tensor: Tensor) -> Self:
        return type(self)(tensor, self.lod)

    def signature(self) -> dict[str, Any]:
        tensor = self.tensor
        return {
            "backend": tensor.place.backend,
            "dtype": tensor.dtype,
            "shape": tensor.shape,
            "LoD": self.lod,
            "layout": tensor.layout,
        }

    def __repr__(self) -> str:
        return f"LoDTensor({self.tensor.meta}, lod={self.lod})"


class SelectedRows(Variable):
    """Some rows of a table `height` rows tall: `tensor[i]` adds to row `rows[i]`."""

    def __init__(self, rows: Tensor, tensor: Tensor, height: int) -> None:
        self.rows, self.tensor, self.height = _check_tensor(rows), _check_tensor(tensor), height
        if not rows.dtype.is_integer or rows.shape != tensor.shape[:1]:
            raise InvalidArgumentError(
                f"{tensor.shape[0]} rows of values need as many integer row ids, not {rows.meta}"
            )
        if not isinstance(height, int) or height < 0:
            raise InvalidArgumentError(f"height must be a count of rows, not {height!r}")

    @property
    def shape(self) -> Shape:
        """The shape of the whole table."""
        return (self.height, *self.tensor.shape[1:])

    def with_tensor(self, tensor: Tensor) -> Self:
        return type(self)(self.rows.to(tensor.place), tensor, self.height)

    def signature(self) -> dict[str, Any]:
        tensor = self.tensor
        return {
            "backend": tensor.place.backend,
            "dtype": tensor.dtype,
            "layout": tensor.layout,
            "height": self.height,
            "shape": self.shape,
        }

    def __repr__(self) -> str:
        return f"SelectedRows({self.tensor.meta}, height={self.height})"


def _check_tensor(tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise DTypeError(f"expected a Tensor, got {type(tensor).__name__}")
    if not tensor.ndim:
        raise InvalidArgumentError("expected a tensor with rows, got a 0-d one")
    return tensor


def _check_variable(variable: object) -> Variable:
    if not isinstance(variable, Variable):
        raise DTypeError(f"expected a LoDTensor or SelectedRows, got {type(variable).__name__}")
    return variable


def get_tensor(variable: Tensor | Variable) -> Tensor:
    """The dense data of any variable."""
    return variable if isinstance(variable, Tensor) else _check_variable(variable).tensor


def share_dims_and_lod(source: Variable, tensor: Tensor) -> Variable:
    """`tensor` with the shape and the LoD, or the rows and height, of `source`."""
    return _check_variable(source).with_tensor(tensor.reshape(source.tensor.shape))


def enforce_same_shape_and_dtype(a: Variable, b: Variable) -> None:
    """Raise unless both agree in kind, backend, dtype, shape, layout and LoD or height."""
    if type(_check_variable(a)) is not type(_check_variable(b)):
        raise DTypeError(f"cannot mix {type(a).__name__} with {type(b).__name__}")
    theirs = b.signature()
    for name, value in a.signature().items():
        if value != theirs[name]:
            raise InvalidArgumentError(
                f"the variables differ in {name}: {value} and {theirs[name]}"
            )
