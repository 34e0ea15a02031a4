"""Reductions over rows so long that a whole one in a temporary would dwarf the input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from phisdk.plugin import DataType, Expr, Formula, Launch, TensorMeta, scalar
from phisdk_cpu.arrays import Array, Shape
from phisdk_cpu.blocks import Blocks
from phisdk_cpu.reducers import UFUNCS, identity

Evaluator = Callable[[Formula, Sequence[TensorMeta], Sequence[Any]], Launch]


class _Partial(Blocks):
    """One reduction, whose blocks cut the rows and are each combined into the output."""

    spans_rows = False

    def _program(self, block: Shape) -> Launch:
        (root,), reduce = self.roots, super()._program(block)
        combine, shape = UFUNCS[root.kind], self._own(0, block)

        def accumulate(total: Array, *data: Any) -> None:
            part = np.empty(shape, root.dtype.numpy)
            reduce(part, *data)
            with np.errstate(all="ignore"):
                combine(total, part, out=total)

        return accumulate


def staged(
    formula: Formula, outputs: Sequence[TensorMeta], inputs: Sequence[Any], evaluator: Evaluator
) -> Launch:
    """A pass for each reduction, whose result is one more input of the passes after it."""
    place, metas = outputs[0].place, list(inputs)
    passes: list[tuple[Launch, Expr]] = []

    def reduced(node: Expr) -> Expr:
        if node.kind not in scalar.REDUCTIONS:
            return node
        total = TensorMeta(place, _widest(node.dtype), formula.row_shape)
        alone = Formula(formula.shape, formula.axes, (node,))
        passes.append((_Partial(alone, [total], tuple(metas)).launch, node))
        metas.append(total)
        return scalar.load(len(metas) - 1, total).to(node.dtype)

    roots = scalar.rewrite(formula.outputs, reduced)
    stores = []
    for root, meta in zip(roots, outputs, strict=True):
        shape = formula.shape if meta.shape == formula.shape else formula.row_shape
        seen = TensorMeta(place, meta.dtype, shape, formula.output_strides(meta))
        stores.append((evaluator(Formula(shape, (), (root,)), [seen], metas), shape))

    def launch(*data: Any) -> None:
        given = list(data[len(outputs) :])
        for run, node in passes:
            start = identity(node.kind, node.dtype)
            total = np.full(formula.row_shape, start, _widest(node.dtype).numpy)
            run(total, *given)
            given.append(total)
        for out, (store, shape) in zip(data, stores, strict=False):
            store(out.reshape(shape), *given)

    return launch


def _widest(dtype: DataType) -> DataType:
    """The totals of many blocks are added one after another, which single precision cannot bear."""
    return (
        DataType.complex128 if dtype.is_complex else DataType.float64 if dtype.is_float else dtype
    )
