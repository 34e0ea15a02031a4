"""Any formula on NumPy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from phisdk.plugin import Expr, Formula, KernelContext, Launch, TensorMeta, scalar
from phisdk_cpu.arrays import BLOCK, FEW
from phisdk_cpu.blocks import SHORT, Blocks, is_one_pass
from phisdk_cpu.intrinsics import simplify
from phisdk_cpu.long_rows import staged
from phisdk_cpu.program import compile_formula

LARGEST_BLOCK = 1 << 20
"""In elements. Rows that need larger blocks are reduced piece by piece."""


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
    in_order = all(meta.is_contiguous for meta in (*outputs, *inputs) if meta)
    if math.prod(shape) > _most_at_once(formula, in_order):
        blocks = Blocks(formula, outputs, inputs)
        if axes and math.prod(blocks.block) > LARGEST_BLOCK and not is_one_pass(formula):
            return staged(formula, outputs, inputs, evaluator)
        return blocks.launch
    given = [meta and (meta.dtype if meta.is_number else meta.shape) for meta in inputs]
    kept = [meta.shape if meta.ndim == len(shape) else formula.row_shape for meta in outputs]
    launch = compile_formula(formula, kept, given, in_order and math.prod(shape) <= FEW)
    if all(meta.ndim == len(shape) for meta in outputs):
        return launch
    count = len(outputs)
    return lambda *data: launch(*map(np.ndarray.reshape, data[:count], kept), *data[count:])


def _most_at_once(formula: Formula, in_order: bool) -> float:
    """Up to how many elements NumPy is best given the operands as they are."""
    rank, axes = len(formula.shape), formula.axes
    if not axes:
        return math.inf if in_order and is_one_pass(formula) else BLOCK
    if rank > 32:
        return 1  # Reducers add dimensions, of which NumPy has only so many.
    return BLOCK if axes == (rank - 1,) and formula.shape[-1] > SHORT else FEW
