"""The op that runs a group of fused ops."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from phisdk.core.meta import NUMBERS
from phisdk.core.place import Place
from phisdk.core.shapes import Shape
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.discovery import get_runtime
from phisdk.dispatch.entry import make_function
from phisdk.dispatch.op import Op, Result
from phisdk.dispatch.params import Operands
from phisdk.graph.program import Drawn, Node, Value
from phisdk.graph.recent import like_a_plan
from phisdk.ops._stepwise import stepwise
from phisdk.ops.scalar import Expr, Formula


@dataclass(frozen=True, repr=False)
class _Body:
    """Unlike the body of `ops.fused`, it knows its space, which no operand need span."""

    formula: Formula
    shapes: tuple[Shape, ...]

    def __call__(self, *operands: Expr) -> tuple[Expr, ...]:
        return self.formula.outputs


def _declaration(operands: Operands, body: Hashable, place: Place) -> list[Result]:
    """The ops that a program fused."""
    assert isinstance(body, _Body)
    pairs = zip(body.shapes, body.formula.outputs, strict=True)
    return [Result(shape, expr.dtype) for shape, expr in pairs]


@cache
def _op(outputs: int) -> Op:
    op = Op("fused", _declaration, stepwise, outputs, formula=lambda c: c.attrs["body"].formula)
    return make_function(op).op


def fused_node(
    formula: Formula, inputs: Sequence[Any], outputs: Sequence[Value], has_out: bool
) -> Node:
    metas = tuple(
        x.meta if type(x) is Value else NUMBERS[int if type(x) is Drawn else type(x)]
        for x in inputs
    )
    ctx = _context(formula, metas, tuple(value.meta for value in outputs), has_out)
    return Node(ctx, tuple(inputs), tuple(outputs))


@like_a_plan
def _context(formula: Formula, inputs: Any, outputs: Any, has_out: bool) -> KernelContext:
    place, dtypes = outputs[0].place, tuple(meta.dtype for meta in outputs)
    attrs = {"body": _Body(formula, tuple(meta.shape for meta in outputs)), "place": place}
    op, ranges = _op(len(outputs)), (range(len(inputs)),)
    runtime = get_runtime(place)
    return KernelContext(op, runtime, dtypes[0], inputs, ranges, attrs, outputs, has_out, dtypes)
