"""Everything about a tensor except its data."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import reduce
from operator import mul
from typing import Any, ClassVar

from phisdk.core.dtype import DEFAULTS, DataType, Kind, promote_types
from phisdk.core.layout import DataLayout
from phisdk.core.locks import fork_safe_lock
from phisdk.core.place import CPU, Place
from phisdk.core.shapes import (
    Shape,
    check_shape,
    contiguous_strides,
    memory_order,
    same_strides,
    strides_in_order,
)
from phisdk.core.weak import WeakValues


class TensorMeta:
    """Place, dtype, shape and strides. Equal metas are one object, which makes plan keys cheap."""

    __slots__ = (
        "__weakref__", "byte_strides", "dtype", "is_contiguous", "is_dense", "nbytes", "ndim",
        "numel", "place", "shape", "span", "strides",
    )  # fmt: skip
    place: Place
    dtype: DataType
    shape: Shape
    strides: Shape
    byte_strides: Shape
    ndim: int
    numel: int
    nbytes: int
    span: int
    """Elements from the first to the last one addressed, gaps included."""
    is_contiguous: bool
    is_dense: bool
    """Whether some order of the dimensions is contiguous: no gaps and no repeats."""
    is_number: ClassVar[bool] = False
    _known: ClassVar[WeakValues[TensorMeta]] = WeakValues()

    def __new__(
        cls, place: Place, dtype: DataType, shape: Shape, strides: Shape | None = None
    ) -> TensorMeta:
        if strides is None:
            strides = contiguous_strides(shape)
        key = (cls, place, dtype, shape, strides)
        self = cls._known.get(key)
        if self is not None:
            return self
        check_shape(shape)
        self = object.__new__(cls)
        self.place, self.dtype, self.shape, self.strides = place, dtype, tuple(shape), strides
        self.ndim, self.numel = len(shape), math.prod(shape)
        self.nbytes = self.numel * dtype.itemsize
        self.byte_strides = tuple([stride * dtype.itemsize for stride in strides])
        self.span = self.numel and 1 + sum(map(mul, shape, strides)) - sum(strides)
        self.is_contiguous = same_strides(shape, strides, contiguous_strides(shape))
        self.is_dense = self.is_contiguous or same_strides(
            shape,
            strides,
            strides_in_order(shape, sorted(range(self.ndim), key=lambda d: -strides[d])),
        )
        with _INTERNING:
            return cls._known.setdefault(key, self)

    def view(self, shape: Shape, strides: Shape | None = None) -> TensorMeta:
        """The same place and dtype with another shape, contiguous unless `strides` are given."""
        return TensorMeta(self.place, self.dtype, shape, strides)

    def at(self, place: Place) -> TensorMeta:
        return TensorMeta(place, self.dtype, self.shape, self.strides)

    def like(self, place: Place | None = None, dtype: DataType | None = None) -> TensorMeta:
        """The meta of a fresh tensor of this shape that keeps this order in memory."""
        strides = self.strides
        if not self.is_dense:
            strides = strides_in_order(self.shape, memory_order(self.shape, strides))
        return TensorMeta(place or self.place, dtype or self.dtype, self.shape, strides)

    def has_strides(self, strides: Shape) -> bool:
        return same_strides(self.shape, self.strides, strides)

    @property
    def repeats_elements(self) -> bool:
        return any(n > 1 and not s for n, s in zip(self.shape, self.strides, strict=True))

    @property
    def layout(self) -> DataLayout:
        if self.is_contiguous:
            return DataLayout.NCHW
        channels_last = self.has_strides(DataLayout.NHWC.strides(self.shape))
        return DataLayout.NHWC if channels_last else DataLayout.ANY

    def __repr__(self) -> str:
        strides = "" if self.is_contiguous else f" strides {self.strides}"
        return f"{self.dtype}{list(self.shape)}{strides} on {self.place}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.place, self.dtype, self.shape, self.strides)


class NumberMeta(TensorMeta):
    """Stands for a Python number among a call's operands. Its value arrives at run time."""

    __slots__ = ()
    is_number = True

    def __repr__(self) -> str:
        return f"{self.dtype.kind.name.lower()} number"


_INTERNING = fork_safe_lock()

NUMBERS: dict[type, TensorMeta] = {
    bool: NumberMeta(CPU, DataType.bool, ()),
    int: NumberMeta(CPU, DataType.int64, ()),
    float: NumberMeta(CPU, DataType.float64, ()),
    complex: NumberMeta(CPU, DataType.complex128, ()),
}


def result_type(operands: Iterable[TensorMeta]) -> DataType:
    """`torch.result_type`: numbers, then 0-d tensors, count only if of a higher kind."""
    ranks: tuple[list[DataType], ...] = ([], [], [])
    for meta in operands:
        if meta.is_number:
            ranks[2].append(DEFAULTS[meta.dtype.kind])
        else:
            ranks[meta.ndim == 0].append(meta.dtype)
    return reduce(_outrank, [reduce(promote_types, rank) for rank in ranks if rank])


def _outrank(strong: DataType, weak: DataType) -> DataType:
    if weak.kind <= strong.kind:
        return strong
    if weak.kind is Kind.COMPLEX and strong.is_float:
        return promote_types(strong, DataType.complex64)
    return weak
