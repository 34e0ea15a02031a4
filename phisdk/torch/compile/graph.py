"""Running one of PyTorch's graphs: programs, and between them the calls that PyTorch keeps."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from phisdk.core import errors
from phisdk.core.place import Place
from phisdk.dispatch.discovery import get_runtime
from phisdk.graph.onnx.device import OnnxDevice
from phisdk.torch.arguments import tensors_in
from phisdk.torch.compile import _private, checkpointing
from phisdk.torch.compile.fragment import Fragment
from phisdk.torch.compile.lowering import Unlowered
from phisdk.torch.compile.memory import Memory, raise_late_errors
from phisdk.torch.compile.pieces import Cutter, Run, sources_of
from phisdk.torch.errors import OutOfMemoryError

SETTLED_VALUES = 2
"""A size that has had more values than this no longer gets a whole program for each."""


class _Step(NamedTuple):
    piece: Run | Node
    fragment: Fragment | None
    dead: list[Node]
    """What no later step reads."""


class CompiledGraph:
    def __init__(
        self, module: torch.fx.GraphModule, weights: Iterable[int], memory: Memory, *, spends: bool
    ) -> None:
        """A graph that `spends` its inputs, as a backward pass does, is their last reader."""
        self._spends = spends
        graph = _tidied(module.graph)
        self._memory, self._cutter = memory, Cutter(graph, memory)
        self._inputs = graph.find_nodes(op="placeholder")
        self._constants = {
            node: operator.attrgetter(node.target)(module)
            for node in graph.nodes
            if node.op == "get_attr"
        }
        self._weights = {self._inputs[position] for position in weights} | self._constants.keys()
        lowered = [node.meta.get("val") for node in self._cutter.lowered]
        self._sizes = [
            (position, symbols, set[int]())
            for position, node in enumerate(self._inputs)
            if isinstance(node.meta.get("val"), (torch.SymInt, torch.SymFloat))
            and len(symbols := _private.symbols_of(node.meta["val"])) == 1
        ]
        if any(map(_runs_onnx, {memory.place_of(x.device) for x in tensors_in(lowered)})):
            # One engine serves every size there, and a cut would only make more to compile.
            self._sizes = []
        self._complex = [
            (position, traced.is_conj())
            for position, node in enumerate(self._inputs)
            if isinstance(traced := node.meta.get("val"), torch.Tensor) and traced.is_complex()
        ]
        self._unwatched = memory.unwatched(tensors_in(lowered))
        self._restless: frozenset[str] = frozenset()
        self._fragments: dict[str, Fragment] = {}
        self._plan(self._cutter.cut(self._restless))

    def run(self, arguments: list[Any]) -> Any:
        for position, symbols, seen in self._sizes:
            if len(seen) <= SETTLED_VALUES:
                seen.add(arguments[position])
                if len(seen) > SETTLED_VALUES:
                    self._restless |= symbols
                    self._plan(self._cutter.cut(self._restless))
        # PyTorch traces a gradient as lazily conjugated if its result is, but hands over either.
        for position, is_conjugated in self._complex:
            if arguments[position].is_conj() != is_conjugated:
                arguments[position] = _with_other_conjugate_bit(arguments[position])
        values = dict(zip(self._inputs, arguments, strict=True)) | self._constants
        arguments.clear()
        try:
            results = self._follow(values)
            raise_late_errors(self._unwatched)
            return results
        except errors.OutOfMemoryError as error:
            raise OutOfMemoryError(*error.args) from error.__cause__
        finally:
            values.clear()

    def _follow(self, values: dict[Node, Any]) -> Any:
        steps, position = self._steps, 0
        while True:
            piece, fragment, dead = steps[position]
            given = [values[node] for node in sources_of(piece)]
            for node in dead:
                del values[node]
            if isinstance(piece, Node):
                known = dict(zip(sources_of(piece), given, strict=True))
                args, kwargs = map_arg((piece.args, piece.kwargs), known.__getitem__)
                if piece.op == "output":
                    return args[0]
                values[piece] = piece.target(*args, **kwargs)
                del known, args, kwargs
            else:
                assert fragment
                try:
                    values.update(zip(piece.outputs, fragment.run(given), strict=True))
                except Unlowered as declined:
                    values.update(zip(piece.inputs, given, strict=True))
                    parts = self._cutter.cut_out(piece.nodes[declined.position], piece)
                    steps = self._plan([*steps[:position], *parts, *steps[position + 1 :]])
                    continue
            position += 1

    def _plan(self, pieces: Sequence[_Step | Run | Node]) -> list[_Step]:
        steps = [x if isinstance(x, _Step) else _Step(x, self._fragment(x), []) for x in pieces]
        last = {node: at for at, step in enumerate(steps) for node in sources_of(step.piece)}
        steps = [step._replace(dead=[]) for step in steps]
        for node, at in last.items():
            steps[at].dead.append(node)
        self._steps = steps
        return steps

    def _fragment(self, piece: Run | Node) -> Fragment | None:
        if isinstance(piece, Node):
            return None
        fragment = Fragment(piece, self._weights, self._memory, self._spends)
        return self._fragments.setdefault(fragment.key, fragment)


def _runs_onnx(place: Place) -> bool:
    return isinstance(get_runtime(place).device, OnnxDevice)


def _with_other_conjugate_bit(x: torch.Tensor) -> torch.Tensor:
    """The same values."""
    return x.resolve_conj() if x.is_conj() else x.conj().resolve_conj().conj()


def _tidied(graph: torch.fx.Graph) -> torch.fx.Graph:
    for node in list(graph.nodes):
        if node.target in _private.WITHOUT_EFFECT:
            graph.erase_node(node)
        elif node.target is torch.ops.aten.copy_.default:
            node.replace_all_uses_with(node.args[0])
        elif node.target in checkpointing.REPLACEMENTS:
            node.target = checkpointing.REPLACEMENTS[node.target]
    return graph
