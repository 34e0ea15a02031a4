"""A large formula, block by block in the order of its memory."""

from __future__ import annotations

import math
import operator
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import product, repeat
from typing import Any

import numpy as np

from phisdk.plugin import DataType, Expr, Formula, Launch, TensorMeta, scalar, shapes
from phisdk_cpu.arrays import BLOCK, Array, Shape, block_shape, pieces
from phisdk_cpu.casts import is_plain
from phisdk_cpu.program import compile_formula

_RUN = 1024
"""The fewest neighbouring elements that are worth a pass of NumPy's inner loop."""
SHORT = 16
"""NumPy pays for each row, so rows up to this length are copied to lie side by side."""
_TILE = 128
"""The side of a block whose operands lie in different orders."""


class Blocks:
    """The formula's space with its dimensions sorted and merged, and then cut into blocks."""

    spans_rows = True
    """Whether a block holds whole rows."""

    def __init__(self, formula: Formula, outputs: Sequence[TensorMeta], inputs: Sequence[Any]):
        self.count, self.inputs = len(outputs), inputs
        nodes, metas = scalar.walk(formula.outputs), [*outputs, *inputs]
        read = sorted(node.value for node in nodes if node.kind == "input")
        strides = {at: formula.output_strides(meta) for at, meta in enumerate(outputs)}
        strides |= {self.count + slot: formula.input_strides(inputs[slot]) for slot in read}
        order, self.regroups = _order(formula, strides.values())
        self._merge(formula, order, strides, [node for node in nodes if node.kind == "index"])

        self.roots = scalar.rewrite(formula.outputs, self._count_from_block)
        self.block = self._block(formula)
        self.pieces = pieces(self.shape, self.block)
        self.sizes = [[part.stop - part.start for part in parts] for parts in self.pieces]
        self.views = {}
        for at, walk in strides.items():
            if metas[at].ndim or at < self.count:
                view = _viewer(formula, metas[at], walk, order, self._own(at, self.shape))
                self.views[at] = view, self._pieces(at)
        self.program = cache(self._program)

    def _merge(
        self, formula: Formula, order: Shape, strides: dict[int, Shape], counters: list[Expr]
    ) -> None:
        """Join the dimensions that every operand, every index and the count of rows walk as one."""
        kept = [dim for dim in order if dim not in formula.axes]
        counted = [*(node.value for node in counters), kept]
        walks = [*strides.values(), *(shapes.strides_in_order(formula.shape, d) for d in counted)]
        ordered = ([sizes[dim] for dim in order] for sizes in (formula.shape, *walks))
        self.shape, (*merged, rows) = shapes.collapse(*ordered)
        self.axes = tuple(dim for dim, stride in enumerate(rows) if not stride)
        self.strides = dict(zip(strides, merged, strict=False))
        self.counters = dict(zip(counters, merged[len(strides) :], strict=True))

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

    def _block(self, formula: Formula) -> Shape:
        least = [1] * (len(self.shape) - 1) + [_RUN]
        crossed = [s.index(1) for s in self.strides.values() if s[-1] > 1 and 1 in s]
        crossed = [] if self.regroups else crossed
        if not (crossed or self.regroups) and is_one_pass(formula):
            return self.shape
        for dim in [*crossed, -1] if crossed else []:
            least[dim] = _TILE
        for axis in self.axes if self.spans_rows else ():
            least[axis] = self.shape[axis]
        steps = (node for node in scalar.walk(self.roots) if node.args or node.kind == "index")
        widest = max([4, *(node.dtype.itemsize for node in steps)])
        return block_shape(self.shape, _TILE * _TILE if crossed else BLOCK * 4 // widest, least)

    def _program(self, block: Shape) -> Launch:
        inputs = [meta.dtype if meta and meta.is_number else () for meta in self.inputs]
        for at in self.views.keys() - range(self.count):
            inputs[at - self.count] = self._own(at, block)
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
            if self.regroups and at >= self.count:
                arguments[at] = map(np.ascontiguousarray, arguments[at])
        for strides in self.counters.values():
            pairs = zip(self.pieces, strides, strict=True)
            firsts = ([part.start * stride for part in parts] for parts, stride in pairs)
            arguments.append(map(sum, product(*firsts)))
        deque(map(operator.call, map(self.program, product(*self.sizes)), *arguments), maxlen=0)


def _order(formula: Formula, strides: Iterable[Shape]) -> tuple[Shape, bool]:
    """The dimensions from outermost to innermost, and whether blocks are copied into that order."""
    shape, axes = formula.shape, formula.axes
    order = shapes.memory_order(shape, *sorted(strides, key=lambda walk: walk.count(0)))
    innermost = next(dim for dim in reversed(order) if shape[dim] > 1)
    if innermost in axes and math.prod(shape[axis] for axis in axes) <= SHORT:
        return tuple(sorted(order, key=lambda dim: dim not in axes)), True
    return order, False


def is_one_pass(formula: Formula) -> bool:
    """Whether it makes no temporary, so that blocks would gain nothing."""
    steps = [node for node in scalar.walk(formula.outputs) if node.args or node.kind == "index"]
    return len(steps) <= 1 and all(
        is_plain(node.args[0].dtype, node.dtype, BLOCK)
        if node.kind == "cast"
        else node.kind not in ("index", "where", "pow")
        for node in steps
    )


def _viewer(
    formula: Formula, meta: TensorMeta, strides: Shape, order: Shape, merged: Shape
) -> Callable[[Array], Array]:
    """From an operand to its view in the merged space, where what it repeats has size 1."""
    once = tuple(slice(None) if stride else slice(1) for stride in meta.strides)
    spread = [n if stride else 1 for n, stride in zip(formula.shape, strides, strict=True)]
    return lambda array: array[..., *once].reshape(spread).transpose(order).reshape(merged)
