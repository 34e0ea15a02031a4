"""A run of ATen calls, and a program for each set of shapes that it has met."""

from __future__ import annotations

import operator
from collections.abc import Container
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from phisdk.core.tensor import Tensor
from phisdk.graph.executable import Executable
from phisdk.graph.recent import Recent
from phisdk.torch.compile import _private
from phisdk.torch.compile.expectations import expected
from phisdk.torch.compile.lowering import Call, Reference, lower
from phisdk.torch.compile.memory import Memory, allocate_result
from phisdk.torch.compile.pieces import Run


class Fragment:
    """Runs with equal `key`s do the same to their inputs, so they can share one fragment."""

    def __init__(self, run: Run, weights: Container[Node], memory: Memory, spends: bool) -> None:
        positions = {node: at for at, node in enumerate([*run.inputs, *run.nodes])}

        def call(node: Node) -> Call:
            args, kwargs = map_arg((node.args, node.kwargs), lambda x: Reference(positions[x]))
            return Call(node.target, args, dict(kwargs), expected(node.meta.get("val")))

        self._calls = list(map(call, run.nodes))
        self._sources = list(map(_private.module_of, run.nodes))
        self._names = [node.name for node in run.inputs]
        self._weights = [node in weights for node in run.inputs]
        self._borrowers = [
            memory.borrow_weight if weight else memory.borrow_any for weight in self._weights
        ]
        self._results = [positions[node] for node in run.outputs]
        self._devices = [node.meta["val"].device for node in run.outputs]
        self._memory, self._spends = memory, spends
        self._executables: Recent[Executable] = Recent()
        self.key = repr((self._calls, self._weights, self._results))

    def run(self, given: list[Any]) -> list[torch.Tensor]:
        """Empties `given`, unless it raises `Unlowered`."""
        values = list(map(operator.call, self._borrowers, given))
        signature = tuple([x.meta if x.__class__ is Tensor else repr(x) for x in values])
        executable = self._executables.get(signature, self._compile, values)
        values = [x for x in values if x.__class__ is Tensor]
        given.clear()
        return list(map(self._memory.hand_over, executable.run(values), self._devices))

    def _compile(self, values: list[Any]) -> Executable:
        inputs = [
            (name, x.meta, weight and not x.storage.shared)
            if type(x) is Tensor
            else (name, x, False)
            for name, x, weight in zip(self._names, values, self._weights, strict=True)
        ]
        program = lower(self._calls, self._sources, inputs, self._results, self._memory)
        program = replace(program, spent=frozenset(self._names if self._spends else ()))
        return Executable(program, allocate_result=allocate_result)
