"""A program's nodes, which read and write strided buffers, as a graph of ONNX values."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from phisdk.core.dtype import DataType
from phisdk.dispatch.kernel import DeclinedError
from phisdk.graph.indexing import compact, shows_all
from phisdk.graph.onnx.builder import INPUT, WEIGHT, Builder, OnnxNode, number
from phisdk.graph.onnx.formulas import FormulaTranslator
from phisdk.graph.onnx.operators import RULES, apply_operator
from phisdk.graph.onnx.views import Content, is_same_view, read_view, write_view
from phisdk.graph.program import Buffer, Node, Value
from phisdk.ops.scalar import Expr


class NumberArgument(NamedTuple):
    """A number that each eager call passes anew, in input slot `slot`."""

    slot: int


class Translation:
    """Each view of a buffer from outside is an input of its own, which the host lays out.

    `wholes` has a view of all of each such buffer, and `weights` those that seldom change.
    """

    def __init__(
        self, device: Any, wholes: Mapping[Buffer, Value], weights: Container[Buffer] = ()
    ) -> None:
        self.graph = Builder(device.supports)
        self.contents: dict[Buffer, Content] = {}
        """What the buffers that were made here hold."""
        self.writes: list[tuple[Value, OnnxNode]] = []
        """The writes to buffers from outside, in order."""
        self._custom_ops, self._wholes, self._weights = device.custom_ops, wholes, weights
        self._leaves: dict[Any, OnnxNode] = {}
        self._reads: dict[Buffer, dict[Value, OnnxNode]] = {}

    def add(self, node: Node) -> None:
        """Raises `DeclinedError`, and changes nothing, if the device cannot take it here."""
        checks = len(self.graph.checks)
        try:
            targets = [*node.outputs, *(node.inputs[slot] for slot in node.ctx.mutated)]
            results = self._results(node)
            dtypes = node.ctx.result_dtypes or (node.ctx.dtype,)
            results = [
                self.graph.cast(self.graph.cast(result, dtype), target.meta.dtype)
                for result, dtype, target in zip(results, dtypes, targets, strict=True)
            ]
            self._store(node, list(zip(targets, results, strict=True)))
        except DeclinedError:
            del self.graph.checks[checks:]
            raise

    def _results(self, node: Node) -> list[OnnxNode]:
        ctx = node.ctx
        if op_type := self._custom_ops.get(node.name):
            return [apply_operator(self, ctx, op_type, node.inputs, **ctx.attrs)]
        if node.name in RULES and (node.reads or not ctx.formula):
            try:
                return [RULES[node.name](self, ctx, *node.inputs)]
            except DeclinedError:
                if not ctx.formula:
                    raise
        if not ctx.formula:
            raise DeclinedError(f"ONNX has no {node.name}")

        def load(expr: Expr) -> OnnxNode:
            return self.read_unexpanded(node.inputs[expr.value], expr.dtype)

        translator = FormulaTranslator(self.graph, ctx.formula, load)
        return [translator.output(at, meta.shape) for at, meta in enumerate(ctx.outputs)]

    def _store(self, node: Node, results: list[tuple[Value, OnnxNode]]) -> None:
        changed: dict[Buffer, Content] = {}
        writes = []
        for target, result in results:
            content = changed.get(target.buffer) or self.contents.get(target.buffer)
            if node.made:
                changed[target.buffer] = Content(target, result)
            elif content:
                changed[target.buffer] = write_view(self.graph, content, target, result)
            else:
                writes.append((target, result))
        self.contents |= changed
        self.writes += writes
        for target, _ in results:
            self._reads.pop(target.buffer, None)

    def read(self, value: Any, dtype: DataType | None = None) -> OnnxNode:
        """A tensor or a number, in `dtype` if one is given."""
        node = self.read_unexpanded(value, dtype)
        return self.graph.expand(node, value.meta.shape) if type(value) is Value else node

    def read_unexpanded(self, value: Any, dtype: DataType | None = None) -> OnnxNode:
        """As `read`, but with size 1 along the dimensions that a view is broadcast over."""
        if type(value) is Value:
            known = self._reads.setdefault(value.buffer, {})
            if value not in known:
                known[value] = self._view(compact(value))
            return self.graph.cast(known[value], dtype or value.meta.dtype)
        assert dtype
        if type(value) is NumberArgument:
            leaf = OnnxNode(INPUT, dtype, (), content=value)
            return self._leaves.setdefault((value, dtype), leaf)
        return number(value, dtype)

    def _view(self, view: Value) -> OnnxNode:
        if content := self.contents.get(view.buffer):
            return read_view(self.graph, content, view)
        if writes := [write for write in self.writes if write[0].buffer is view.buffer]:
            return self._after_writes(view, writes)
        if view.buffer not in self._weights:
            return self._leaf(INPUT, view)
        whole = self._wholes[view.buffer]
        if view == whole or (whole.meta.is_dense and shows_all(view, whole)):
            return self._leaf(WEIGHT, view)
        # Which part is read may depend on a size, so the part cannot be the constant.
        try:
            return read_view(self.graph, Content(whole, self._leaf(WEIGHT, whole)), view)
        except DeclinedError:
            return self._leaf(INPUT, view)

    def _after_writes(self, view: Value, writes: list[tuple[Value, OnnxNode]]) -> OnnxNode:
        if is_same_view(view, writes[-1][0]):
            return writes[-1][1]
        whole = self._wholes[view.buffer]
        content = Content(whole, self._leaf(INPUT, whole))
        for target, values in writes:
            content = write_view(self.graph, content, target, values)
        return read_view(self.graph, content, view)

    def _leaf(self, kind: str, view: Value) -> OnnxNode:
        leaf = OnnxNode(kind, view.meta.dtype, view.meta.shape, content=view)
        return self._leaves.setdefault(view, leaf)
