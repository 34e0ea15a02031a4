"""Any formula on NumPy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from phisdk.plugin import Expr, Formula, KernelContext, Launch, TensorMeta, scalar
from phisdk_cpu.arrays import BLOCK, FEW
from phisdk_cpu.blocks import SHORT, Blocks
from phisdk_cpu.intrinsics import simplify
from phisdk_cpu.program import compile_formula


def build(ctx: KernelContext) -> Launch:
    return evaluator(ctx.formula, ctx.outputs, ctx.inputs)


def evaluator(formula: Formula, outputs: Sequence[TensorMeta], inputs: Sequence[Any]) -> Launch:
    """`launch(*outputs, *inputs)` for arrays and numbers that these metas describe."""
    shape, axes = formula.shape, formula.axes

    def settle(node: Expr) -> Expr:
        if node.kind == "size":
            return scalar.const(math.prod(shape[dim] for dim in node.value)).to(node.dtype)
        if node.kind == "cast" and node.args[0].kind == "const":
            return scalar.const(node.args[0].value).to(node.dtype)
        return simplify(node)

    formula = Formula(shape, axes, scalar.rewrite(formula.outputs, settle))
    rows_last = not axes or (axes == (len(shape) - 1,) and shape[-1] > SHORT)
    # Merging dimensions also leaves room under NumPy's limit on them for the reducers to add some.
    if math.prod(shape) > (1 if len(shape) > 32 else BLOCK if rows_last else FEW):
        return Blocks(formula, outputs, inputs).launch
    given = [meta and (meta.dtype if meta.is_number else meta.shape) for meta in inputs]
    kept = [meta.shape if meta.ndim == len(shape) else formula.row_shape for meta in outputs]
    in_order = all(meta.is_contiguous for meta in (*outputs, *inputs) if meta)
    launch = compile_formula(formula, kept, given, in_order and math.prod(shape) <= FEW)
    if all(meta.ndim == len(shape) for meta in outputs):
        return launch
    count = len(outputs)
    return lambda *data: launch(*map(np.ndarray.reshape, data[:count], kept), *data[count:])
