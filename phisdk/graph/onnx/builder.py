"""ONNX nodes as plain objects. Each is offered to the device as it is made."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from phisdk.core.dtype import DataType, Kind
from phisdk.core.errors import PhiError
from phisdk.core.host import host_number
from phisdk.core.shapes import Shape, broadcast_shapes
from phisdk.dispatch.kernel import DeclinedError

OPSET = 20

# The leaves of a graph. No ONNX op has a name in lower case.
INPUT = "input"
WEIGHT = "weight"
CONSTANT = "constant"
"""Integers that are part of a graph's structure, such as axes."""
SIZES = "sizes"
"""Integers that may differ when the same program runs on other shapes."""
NUMBER = "number"
"""A scalar that may differ likewise."""


@dataclass(eq=False, slots=True)
class OnnxNode:
    """One ONNX op. `dtype` and `shape` are its result's, so a node also stands for that value."""

    op_type: str
    dtype: DataType
    shape: Shape
    inputs: tuple[OnnxNode, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    domain: str = ""
    content: Any = None
    """For a leaf: its values, or where a run finds them."""

    def __repr__(self) -> str:
        operands = ", ".join(f"{x.dtype}{list(x.shape)}" for x in self.inputs)
        return f"{self.op_type}({operands})"


@dataclass(frozen=True)
class Check:
    """A run raises `error` unless the scalar `passed` is non-zero."""

    passed: OnnxNode
    error: type[PhiError]
    message: str


def constant(values: Sequence[int]) -> OnnxNode:
    return OnnxNode(CONSTANT, DataType.int64, (len(values),), content=tuple(values))


def sizes(values: Sequence[int]) -> OnnxNode:
    return OnnxNode(SIZES, DataType.int64, (len(values),), content=tuple(values))


def number(value: complex, dtype: DataType) -> OnnxNode:
    return OnnxNode(NUMBER, dtype, (), content=host_number(value, dtype))


class Builder:
    """Every method raises `DeclinedError` if the device declines a node that it needs."""

    def __init__(self, supports: Callable[[OnnxNode], bool]) -> None:
        self._supports = supports
        self.checks: list[Check] = []

    def node(
        self,
        op_type: str,
        inputs: Sequence[OnnxNode],
        shape: Shape,
        dtype: DataType | None = None,
        /,
        **attributes: Any,
    ) -> OnnxNode:
        """`op_type` may start with a domain, as in "com.acme.Swish"."""
        domain, _, name = op_type.rpartition(".")
        dtype = dtype or inputs[0].dtype
        made = OnnxNode(name, dtype, tuple(shape), tuple(inputs), attributes, domain)
        if not self._supports(made):
            raise DeclinedError(f"the compiler declines {made}")
        return made

    def elementwise(self, op_type: str, *inputs: OnnxNode, **attributes: Any) -> OnnxNode:
        """An op on inputs that broadcast, and share a dtype except for a condition."""
        shape = inputs[0].shape
        if any(x.shape != shape for x in inputs):
            shape = broadcast_shapes(*(x.shape for x in inputs))
        conditions = inputs[:1] if op_type == "Where" else ()
        compares = op_type in ("Equal", "Less", "LessOrEqual", "IsNaN")

        def make(*operands: OnnxNode) -> OnnxNode:
            dtype = DataType.bool if compares else operands[0].dtype
            return self.node(op_type, (*conditions, *operands), shape, dtype, **attributes)

        made = self.widening(make, *inputs[len(conditions) :])
        return made if compares else self.cast(made, inputs[-1].dtype)

    def where(self, condition: OnnxNode, x: OnnxNode, y: OnnxNode) -> OnnxNode:
        """Also for a device whose Where is exact only when its first choice is a number."""
        try:
            return self.elementwise("Where", condition, x, y)
        except DeclinedError:
            opposite, one = self.elementwise("Not", condition), number(1, x.dtype)
        if y.op_type == NUMBER:
            with contextlib.suppress(DeclinedError):
                return self.elementwise("Where", opposite, y, x)
        x_or_one = self.elementwise("Where", opposite, one, x)
        return self.elementwise("Mul", x_or_one, self.elementwise("Where", condition, one, y))

    def widening(self, make: Callable[..., OnnxNode], *inputs: OnnxNode) -> OnnxNode:
        """`make(*inputs)` in the first dtype that holds them exactly and that the device takes."""
        dtype = inputs[0].dtype
        try:
            return make(*inputs)
        except DeclinedError as declined:
            integers = [x for x in (DataType.int32, DataType.int64) if x.itemsize > dtype.itemsize]
            for wider in integers if dtype.kind < Kind.FLOAT else {dtype.compute} - {dtype}:
                try:
                    return make(*(self.cast(x, wider) for x in inputs))
                except DeclinedError:
                    continue
            raise declined

    def cast(self, x: OnnxNode, dtype: DataType) -> OnnxNode:
        if x.dtype is dtype:
            return x
        if x.op_type == NUMBER:
            with np.errstate(all="ignore"):
                return OnnxNode(NUMBER, dtype, (), content=x.content.astype(dtype.numpy))
        return self.node("Cast", [x], x.shape, dtype, to=dtype)

    def reshape(self, x: OnnxNode, shape: Shape) -> OnnxNode:
        if x.shape != shape and x.op_type == "Reshape":
            x = x.inputs[0]
        return x if x.shape == shape else self.node("Reshape", [x, sizes(shape)], shape)

    def transpose(self, x: OnnxNode, order: Sequence[int]) -> OnnxNode:
        if x.op_type == "Transpose":
            x, order = x.inputs[0], [x.attributes["perm"][dim] for dim in order]
        if list(order) == sorted(order):
            return x
        return self.node("Transpose", [x], tuple(x.shape[dim] for dim in order), perm=tuple(order))

    def expand(self, x: OnnxNode, shape: Shape) -> OnnxNode:
        if x.shape == shape:
            return x
        # A 1 keeps the size that is there, whatever that is in a later run.
        padded = (1,) * (len(shape) - len(x.shape)) + x.shape
        target = sizes([1 if old == new else new for old, new in zip(padded, shape, strict=True)])
        return self.cast(
            self.widening(lambda y: self.node("Expand", [y, target], shape), x), x.dtype
        )

    def positions(self, length: int, dim: int = 0, rank: int = 1) -> OnnxNode:
        """0 to `length` - 1, along one dimension of `rank`."""
        bounds = [number(bound, DataType.int64) for bound in (0, length, 1)]
        shape = tuple(length if other == dim else 1 for other in range(rank))
        return self.reshape(self.node("Range", bounds, (length,)), shape)

    def reduce(self, op_type: str, x: OnnxNode, axes: Sequence[int]) -> OnnxNode:
        """Reduced dimensions stay, with size 1."""
        if not axes:
            return x
        shape = tuple(1 if dim in axes else size for dim, size in enumerate(x.shape))
        made = self.widening(lambda y: self.node(op_type, [y, constant(axes)], shape), x)
        return self.cast(made, x.dtype)

    def check(self, ok: OnnxNode, error: type[PhiError], message: str) -> None:
        """ONNX cannot raise, so the verdict is one more output of the graph."""
        passed = self.reduce("ReduceMin", self.cast(ok, DataType.int32), range(len(ok.shape)))
        self.checks.append(Check(passed, error, message))
