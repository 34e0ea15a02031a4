"""Sample arguments, declared with each op, for the conformance kit and the support table."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from phisdk.core.dtype import DataType, Kind
from phisdk.core.shapes import Shape
from phisdk.dispatch.params import Role

if TYPE_CHECKING:
    from phisdk.dispatch.op import Op


class TestedDType:
    """Stands, in a sample, for the dtype under test."""


TESTED = TestedDType()


@dataclass(frozen=True)
class Data:
    """A random tensor with values in [low, high), of the dtype under test unless one is given."""

    shape: Shape
    low: float = -4
    high: float = 4
    dtype: DataType | None = None
    unique: bool = False
    """Integers that do not repeat, for indices whose duplicates would be undefined."""

    def draw(self, dtype: DataType, rng: np.random.Generator) -> NDArray[Any]:
        dtype = self.dtype or dtype
        values: Any = rng.uniform(self.low, self.high, self.shape)
        if self.unique:
            values = rng.choice(np.arange(int(self.low), int(self.high)), self.shape, replace=False)
        elif dtype.kind is Kind.BOOL:
            values = (rng.random(self.shape) < 0.5) | (self.low > 0)
        elif dtype.is_integer:
            low = max(int(np.ceil(self.low)), dtype.limits[0])
            values = rng.integers(low, max(int(np.ceil(self.high)), low + 1), self.shape)
        elif dtype.is_complex:
            values = values + 1j * rng.uniform(self.low, self.high, self.shape)
        return np.asarray(values).astype(dtype.numpy)


def indices(shape: Shape, size: int, unique: bool = False) -> Data:
    return Data(shape, 0, size, DataType.int64, unique)


class Sample:
    """Arguments as the op takes them, with a shape or a `Data` wherever a tensor goes."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs

    def draw(self, op: Op, dtype: DataType, rng: np.random.Generator) -> dict[str, Any]:
        """Keyword arguments for `op`, with NumPy arrays for its tensors."""

        def fill(value: Any) -> Any:
            if isinstance(value, list):
                return [fill(item) for item in value]
            value = Data(value) if isinstance(value, tuple) else value
            return value.draw(dtype, rng) if isinstance(value, Data) else value

        given = {p.name: value for p, value in zip(op.params, self.args, strict=False)}
        tensors = {p.name for p in op.inputs if p.role is not Role.SCALAR}
        return {
            name: fill(value) if name in tensors else dtype if value is TESTED else value
            for name, value in (given | self.kwargs).items()
        }
