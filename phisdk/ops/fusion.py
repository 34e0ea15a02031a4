"""Any scalar expression as one op."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

from phisdk.core.errors import DTypeError
from phisdk.core.meta import TensorMeta, result_type
from phisdk.core.shapes import Shape, broadcast_shapes, wrap_dim
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.entry import OpFunction, make_function
from phisdk.dispatch.op import OPS, Op, Result
from phisdk.dispatch.params import Inputs, Ints, Operands
from phisdk.ops._declare import require_body, result_strides
from phisdk.ops._stepwise import stepwise
from phisdk.ops.scalar import REDUCTIONS, Expr, Formula, load, walk


def fused(
    body: Callable[..., Any], *operands: Any, axes: Shape = (), outputs: int = 1, out: Any = None
) -> Any:
    """Run `body`, which maps an `Expr` for each operand to one for each output, as one kernel.

    Operands are tensors that broadcast together, or numbers. Reductions run over `axes`, and an
    output that does not vary along them has size 1 there. An output has its expression's dtype,
    so end with `.to(x.dtype)` to return to a narrow float. Plans are keyed on `body`: define it
    once, not for each call.
    """
    return _function(outputs)(operands, body, axes, out=out)


def _formula(operands: Inputs, body: Any, axes: Shape) -> Formula:
    shape = broadcast_shapes(*(meta.shape for meta in operands))
    made = body(*(load(slot, meta) for slot, meta in enumerate(operands)))
    made = made if type(made) is tuple else (made,)
    if not all(isinstance(expr, Expr) and not expr.weak for expr in made):
        raise DTypeError("the body must return expressions that have a dtype")
    dims = sorted({wrap_dim(axis, len(shape)) for axis in axes}) if shape else []
    return Formula(shape, tuple(dims), made)


def _declaration(operands: Operands, body: Hashable, axes: Ints) -> list[Result]:
    """A scalar expression that `ops.fused` or a compiled program made."""
    require_body(body, len(operands))
    formula = _formula(operands, body, axes)
    varying = _varying(formula, operands)
    strides = result_strides(formula.shape, operands)
    key = result_type([meta for meta in operands if not meta.is_number][:1] or operands)
    return [
        Result(formula.shape, expr.dtype, strides, key)
        if expr in varying
        else Result(formula.row_shape, expr.dtype, None, key)
        for expr in formula.outputs
    ]


def _varying(formula: Formula, operands: Inputs) -> set[Expr]:
    """The nodes that differ along the reduced axes; all of them, if nothing is reduced."""

    def spans_axes(meta: TensorMeta) -> bool:
        lead = len(formula.shape) - meta.ndim
        return any(axis >= lead and meta.shape[axis - lead] != 1 for axis in formula.axes)

    varying: set[Expr] = set()
    for node in walk(formula.outputs):
        if (
            not formula.axes
            or (node.kind == "input" and spans_axes(operands[node.value]))
            or (node.kind == "index" and set(node.value) & set(formula.axes))
            or (node.kind not in REDUCTIONS and not varying.isdisjoint(node.args))
        ):
            varying.add(node)
    return varying


def _formula_of(ctx: KernelContext) -> Formula:
    return _formula(ctx.inputs, ctx.attrs["body"], ctx.attrs["axes"])


@cache
def _function(outputs: int) -> OpFunction:
    return make_function(Op("fused", _declaration, stepwise, outputs, formula=_formula_of))


OPS["fused"] = _function(1).op
