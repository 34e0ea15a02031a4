"""Any formula on NumPy. A large one runs block by block, in the order of its memory."""

from __future__ import annotations

import math
import operator
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import product, repeat
from typing import Any

import numpy as np

from phisdk.plugin import DataType, Expr, Formula, KernelContext, Launch, TensorMeta, scalar, shapes
from phisdk_cpu.arrays import BLOCK, FEW, Array, Shape, block_shape, pieces
from phisdk_cpu.casts import is_plain
from phisdk_cpu.intrinsics import simplify
from phisdk_cpu.program import compile_formula

_RUN = 1024
"""The fewest neighbouring elements that are worth a pass of NumPy's inner loop."""
_TILE = 128
"""The side of a block whose operands lie in different orders."""


def build(ctx: KernelContext) -> Launch:
    return evaluator(ctx.formula, ctx.outputs, ctx.inputs)


def evaluator(formula: Formula, outputs: Sequence[TensorMeta], inputs: Sequence[Any]) -> Launch:
    """`launch(*outputs, *inputs)` for arrays and numbers that these metas describe."""
    shape, axes = formula.shape, formula.axes

    def settle(node: Expr) -> Expr:
        if node.kind == "size":
            return scalar.const(math.prod(shape[dim] for dim in node.value)).to(node.dtype)
        if (
            node.kind == "cast"
            and node.args[0].kind == "const"
            and node.dtype is node.dtype.compute
        ):
            return scalar.const(node.args[0].value).to(node.dtype)
        return simplify(node)

    formula = Formula(shape, axes, scalar.rewrite(formula.outputs, settle))
    rows_last = axes in ((), (len(shape) - 1,))
    # Merging dimensions also leaves room under NumPy's limit on them for the reducers to add some.
    if math.prod(shape) > (1 if len(shape) > 32 else BLOCK if rows_last else FEW):
        return _Blocks(formula, outputs, inputs).launch
    given = [meta and (meta.dtype if meta.is_number else meta.shape) for meta in inputs]
    kept = [meta.shape if meta.ndim == len(shape) else formula.row_shape for meta in outputs]
    in_order = all(meta.is_contiguous for meta in (*outputs, *inputs) if meta)
    launch = compile_formula(formula, kept, given, in_order and math.prod(shape) <= FEW)
    if all(meta.ndim == len(shape) for meta in outputs):
        return launch
    count = len(outputs)
    return lambda *data: launch(*map(np.ndarray.reshape, data[:count], kept), *data[count:])


class _Blocks:
    """The formula's space with its dimensions sorted and merged, and then cut into blocks."""

    def __init__(self, formula: Formula, outputs: Sequence[TensorMeta], inputs: Sequence[Any]):
        nodes = scalar.walk(formula.outputs)
        read = sorted({node.value for node in nodes if node.kind == "input"})
        counters = [node for node in nodes if node.kind == "index"]
        self.count, self.inputs = len(outputs), inputs
        strides = {i: formula.output_strides(meta) for i, meta in enumerate(outputs)}
        strides |= {self.count + slot: formula.input_strides(inputs[slot]) for slot in read}
        metas = [*outputs, *inputs]

        whole = formula.shape
        order = shapes.memory_order(whole, *sorted(strides.values(), key=lambda s: s.count(0)))
        rows = shapes.strides_in_order(whole, [dim for dim in order if dim not in formula.axes])
        walks = [
            *strides.values(),
            *(shapes.strides_in_order(whole, c.value) for c in counters),
            rows,
        ]
        self.shape, merged = shapes.collapse(
            [whole[dim] for dim in order], *([walk[dim] for dim in order] for walk in walks)
        )
        self.axes = tuple(dim for dim, stride in enumerate(merged.pop()) if not stride)
        self.strides = dict(zip(strides, merged, strict=False))
        self.counters = dict(zip(counters, merged[len(strides) :], strict=True))
        self.roots = scalar.rewrite(formula.outputs, self._count_from_block)
        steps = [node for node in nodes if node.args or node in counters]
        self.pieces = pieces(self.shape, self._block(steps))
        self.sizes = [[part.stop - part.start for part in parts] for parts in self.pieces]
        self.views = {
            at: (
                _viewer(formula, metas[at], walk, order, self._own(at, self.shape)),
                self._pieces(at),
            )
            for at, walk in strides.items()
            if metas[at].ndim or at < self.count
        }
        self.program = cache(self._program)

    def _own(self, at: int, block: Shape) -> Shape:
        """The shape of one operand's part of a block."""
        return tuple(n if step else 1 for n, step in zip(block, self.strides[at], strict=True))

    def _count_from_block(self, node: Expr) -> Expr:
        """An index as the block's first, which is passed as one more number, plus steps."""
        if node not in self.counters:
            return node
        slot = len(self.inputs) + list(self.counters).index(node)
        position = Expr("number", DataType.int64, (), slot)
        for dim, stride in enumerate(self.counters[node]):
            if stride:
                steps = scalar.index((dim,))
                position = position + (steps if stride == 1 else steps * stride)
        return position

    def _block(self, steps: list[Expr]) -> Shape:
        least = [1] * (len(self.shape) - 1) + [_RUN]
        crossed = [s.index(1) for s in self.strides.values() if s[-1] > 1 and 1 in s]
        if not crossed and len(steps) <= 1 and all(map(_needs_no_memory, steps)):
            return self.shape
        for dim in [*crossed, -1] if crossed else []:
            least[dim] = _TILE
        for axis in self.axes:
            least[axis] = self.shape[axis]
        widest = max([4, *(node.dtype.itemsize for node in steps)])
        return block_shape(self.shape, _TILE * _TILE if crossed else BLOCK * 4 // widest, least)

    def _program(self, block: Shape) -> Launch:
        inputs = [
            self._own(at, block)
            if at in self.views
            else meta.dtype
            if meta and meta.is_number
            else ()
            for at, meta in enumerate(self.inputs, self.count)
        ]
        outputs = [self._own(at, block) for at in range(self.count)]
        firsts = [DataType.int64] * len(self.counters)
        return compile_formula(Formula(block, self.axes, self.roots), outputs, inputs + firsts)

    def _pieces(self, at: int) -> list[list[slice]]:
        """Along each dimension, the operand's slice for each block."""
        pairs = zip(self.pieces, self.strides[at], strict=True)
        return [parts if stride else [slice(None)] * len(parts) for parts, stride in pairs]

    def launch(self, *data: Any) -> None:
        # An iterator for each argument keeps the loop over blocks out of Python.
        arguments: list[Iterable[Any]] = [repeat(value) for value in data]
        for at, (view, parts) in self.views.items():
            arguments[at] = map(view(data[at]).__getitem__, product(*parts))
        for strides in self.counters.values():
            pairs = zip(self.pieces, strides, strict=True)
            firsts = ([part.start * stride for part in parts] for parts, stride in pairs)
            arguments.append(map(sum, product(*firsts)))
        deque(map(operator.call, map(self.program, product(*self.sizes)), *arguments), maxlen=0)


def _needs_no_memory(node: Expr) -> bool:
    if node.kind == "cast":
        return is_plain(node.args[0].dtype, node.dtype, BLOCK)
    return node.kind not in ("index", "where", "pow")


def _viewer(
    formula: Formula, meta: TensorMeta, strides: Shape, order: Shape, merged: Shape
) -> Callable[[Array], Array]:
    """From an operand to its view in the merged space, where what it repeats has size 1."""
    once = tuple(slice(None) if stride else slice(1) for stride in meta.strides)
    spread = [n if stride else 1 for n, stride in zip(formula.shape, strides, strict=True)]
    return lambda array: array[..., *once].reshape(spread).transpose(order).reshape(merged)
