"""A formula as straight-line NumPy code that reuses its temporaries."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from phisdk.plugin import DataType, Expr, Formula, Launch, host_number, scalar, shapes
from phisdk_cpu import casts, reducers
from phisdk_cpu.arrays import Array, Shape, quiet_context
from phisdk_cpu.intrinsics import function_for


def compile_formula(
    formula: Formula, outputs: Sequence[Shape], inputs: Sequence[Any], in_order: bool = False
) -> Launch:
    """`launch(*outputs, *inputs)` for arrays of these shapes. A number is given by its dtype.

    With `in_order`, every array is contiguous, so NumPy itself can allocate a lone output.
    """
    writer = _Writer(formula, outputs, inputs)
    params = [f"out{i}" for i in range(len(outputs))] + [f"x{i}" for i in range(len(inputs))]
    factory = _factory(", ".join(writer.scope), ", ".join(params), tuple(writer.lines))
    launch = factory(*writer.scope.values())
    launch.allocates = in_order and len(outputs) == 1 and bool(outputs[0]) and not writer.pending
    return launch


_SOURCE = """\
def factory({bound}):
    def run({params}):
        {body}
    def launch({params}):
        return quiet().run({call})
    return launch
"""


@lru_cache(maxsize=1024)
def _factory(bound: str, params: str, lines: tuple[str, ...]) -> Callable[..., Any]:
    call = f"run, {params}"
    if len(lines) == 2 and (lone := re.fullmatch(r"out0 = (\w+)\((.*)\)", lines[0])):
        call = ", ".join(lone.groups())  # One ufunc needs no frame of its own.
    source = _SOURCE.format(bound=bound, params=params, body="\n        ".join(lines), call=call)
    namespace: dict[str, Any] = {"quiet": quiet_context}
    exec(compile(source, "<phisdk formula>", "exec"), namespace)
    return namespace["factory"]


class _Writer:
    def __init__(self, formula: Formula, outputs: Sequence[Shape], inputs: Sequence[Any]) -> None:
        self.formula, self.outputs, self.inputs = formula, outputs, inputs
        self.axes = tuple(axis - len(formula.shape) for axis in formula.axes)
        self.scope: dict[str, Any] = {}
        self.lines: list[str] = []
        self.names: dict[Expr, str] = {}
        self.shapes: dict[Expr, Shape] = {}
        self.temporaries: set[Expr] = set()

        stores = [self._stored(root) for root in formula.outputs]
        if len(stores) > 1:  # Storing one output may overwrite an input that is another.
            stores = [Expr("cast", s.dtype, (s,)) if s.kind == "input" else s for s in stores]
        nodes = scalar.walk(stores)
        self.readers = Counter([*stores, *(arg for node in nodes for arg in node.args)])
        for node in nodes:
            self.shapes[node] = self._shape(node)
        self.args = {node: self._arguments(node) for node in nodes}
        absorbed = {node.args[0] for node in nodes if self.args[node] != node.args}
        self.unread = sum(self.readers[node] for node in nodes if node.kind == "input")
        self.pending = dict(enumerate(stores))
        for node in nodes:
            if node not in absorbed:
                self._write(node)
        self.lines += [f"out{i}[...] = {self.names[node]}" for i, node in self.pending.items()]
        self.lines.append("return out0")

    def _stored(self, root: Expr) -> Expr:
        """What to assign to an output, given that assigning casts."""
        count = math.prod(self.formula.shape)
        if root.kind == "cast" and casts.is_plain(root.args[0].dtype, root.dtype, count):
            return root.args[0]
        return root

    def _shape(self, node: Expr) -> Shape:
        if node.kind == "input":
            return self.inputs[node.value]
        if node.kind == "index":
            return tuple(n if dim in node.value else 1 for dim, n in enumerate(self.formula.shape))
        if node.kind in scalar.REDUCTIONS:
            shape = self._spanning(node.args[0])
            return tuple(1 if d in self.axes else n for d, n in enumerate(shape, -len(shape)))
        return shapes.broadcast_shapes(*(self.shapes[arg] for arg in node.args))

    def _spanning(self, node: Expr) -> Shape:
        """The shape of `node` once it is broadcast along the reduced axes."""
        whole = self.formula.shape
        along = [whole[d] if d in self.axes else 1 for d in range(min(self.axes, default=0), 0)]
        return shapes.broadcast_shapes(self.shapes[node], along)

    def _arguments(self, node: Expr) -> tuple[Expr, ...]:
        """A sum takes the factors of a product that nothing else reads."""
        if node.kind == "sum" and (term := node.args[0]).kind == "mul" and self.readers[term] == 1:
            shape = self._spanning(term)
            whole = all(self.shapes[factor] == shape for factor in term.args)
            if whole and reducers.takes_factors(node.dtype, shape, self.axes):
                return term.args
        return node.args

    def _bind(self, prefix: str, value: Any) -> str:
        name = f"{prefix}{len(self.scope)}"
        self.scope[name] = value
        return name

    def _write(self, node: Expr) -> None:
        if node.kind == "input":
            self.names[node] = f"x{node.value}"
            return
        if node.kind == "const":
            self.names[node] = self._bind("c", host_number(node.value, node.dtype))
            return
        args = self.args[node]
        self.readers.subtract(args)
        self.unread -= sum(arg.kind == "input" for arg in args)
        dead = [a for a in dict.fromkeys(args) if a in self.temporaries and not self.readers[a]]
        terms = [f"x{node.value}"] if node.kind == "number" else [self.names[a] for a in args]
        function, target = self._producer(node), None
        if function is None:
            function = function_for(node, [self.shapes[arg] for arg in args])
            target = self._target(node, dead)
        if target:
            # NumPy wants `out` by name for these two.
            terms.append(f"out={target}" if node.kind in ("maximum", "minimum") else target)
        name = self.names[node] = target or f"t{len(self.names)}"
        self.lines.append(f"{name} = {self._bind('f', function)}({', '.join(terms)})")
        if name.startswith("t") and math.prod(self.shapes[node]) > 1:
            self.temporaries.add(node)
        if freed := [self.names[arg] for arg in dead if self.names[arg] != name]:
            self.lines.append(f"del {', '.join(freed)}")

    def _target(self, node: Expr, dead: list[Expr]) -> str | None:
        """Where `node` can be written. An output may share memory with an input yet to be read."""
        shape = self.shapes[node]
        for i, store in self.pending.items():
            fits = self.outputs[i] == shape and self.formula.outputs[i] is node
            if store is node and fits and not self.unread:
                del self.pending[i]
                return f"out{i}"
        spare = (arg for arg in dead if arg.dtype is node.dtype and self.shapes[arg] == shape)
        return next((self.names[arg] for arg in spare), None)

    def _producer(self, node: Expr) -> Callable[..., Array] | None:
        """The function for a node that always makes a new array."""
        if node.kind == "number":
            return _number(self.inputs[node.value], node.dtype)
        if node.kind == "index":
            shape = self.shapes[node]
            return lambda: np.arange(math.prod(shape)).reshape(shape)
        if node.kind == "cast":
            return casts.caster(node.args[0].dtype, node.dtype, math.prod(self.shapes[node]))
        if node.kind in scalar.REDUCTIONS:
            shape = self._spanning(node.args[0])
            reduce = reducers.reducer(node.kind, node.dtype, shape, self.axes)
            if shape == self.shapes[node.args[0]]:
                return reduce
            return lambda x: reduce(np.broadcast_to(x, shape))
        return None


def _number(given: DataType, dtype: DataType) -> Callable[[Any], Array]:
    wanted = dtype.numpy
    if given is dtype or (given.is_float and dtype.is_float):
        return lambda value: np.array(value, wanted)
    if given.is_complex:
        return partial(host_number, dtype=dtype)
    return lambda value: np.array(value, given.numpy).astype(wanted)
