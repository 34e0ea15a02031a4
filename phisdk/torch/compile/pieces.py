"""Cutting a graph into runs of calls that become programs, and calls that PyTorch keeps."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from phisdk.torch.arguments import tensors_in
from phisdk.torch.aten import VIEWS
from phisdk.torch.compile import _private, attention
from phisdk.torch.compile.lowering import SIZES, lowering_of
from phisdk.torch.compile.memory import Memory


@dataclass
class Run:
    """Calls that become one program, with the views and sizes that they need."""

    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]


def _traced(node: Node) -> Any:
    return node.meta.get("val")


class Cutter:
    """Views and arithmetic on sizes cost nothing, so they are done again wherever they are read."""

    def __init__(self, graph: torch.fx.Graph, memory: Memory) -> None:
        self.nodes = [node for node in graph.nodes if node.op == "call_function"]
        self.output = graph.output_node()
        self.positions = {node: position for position, node in enumerate(graph.nodes)}
        self.free: set[Node] = set()
        self.lowered: set[Node] = set()
        held = {node for node in graph.nodes if all(map(memory.holds, tensors_in(_traced(node))))}
        for node in self.nodes:
            if not held.issuperset([node, *node.all_input_nodes]):
                continue
            if node.target is operator.getitem:
                for group in (self.free, self.lowered):
                    group.update([node] if node.args[0] in group else ())
            elif node.target in VIEWS or node.target in SIZES or _is_arithmetic(node):
                self.free.add(node)
            elif lowering_of(node.target) and _starts_its_storage(node):
                self.lowered.add(node)

    def cut(self, restless: frozenset[str]) -> list[Run | Node]:
        """Calls that depend on `restless` sizes are set apart, so the rest is compiled once."""
        return self._pieces([*self._groups(self.nodes, restless), self.output], ())

    def cut_out(self, node: Node, run: Run) -> list[Run | Node]:
        """`run` in pieces, with `node` left to PyTorch from now on."""
        for member in (node, *(user for user in node.users if user.target is operator.getitem)):
            self.free.discard(member)
            self.lowered.discard(member)
        return self._pieces(self._groups(run.nodes, frozenset()), run.outputs)

    def _pieces(
        self, groups: Iterable[list[Node] | Node], kept: Iterable[Node]
    ) -> list[Run | Node]:
        pieces: list[Run | Node] = []
        done: set[Node] = set()
        for group in groups:
            if isinstance(group, Node):
                views = self._free_sources([group], done)
                done.update(views)
                pieces += [*views, group]
                continue
            inside = {*group, *self._free_sources(group, set())}
            nodes = sorted(inside, key=self.positions.__getitem__)
            read = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
            pieces.append(Run(nodes, [x for x in read if x not in inside], []))
        wanted = {*kept, *(x for piece in pieces for x in sources_of(piece))}
        for piece in pieces:
            if isinstance(piece, Run):
                piece.outputs = [x for x in piece.nodes if x in wanted and x in self.lowered]
        return pieces

    def _groups(self, nodes: list[Node], restless: frozenset[str]) -> Iterator[list[Node] | Node]:
        group: list[Node] = []
        current: frozenset[str] = frozenset()
        shown: dict[Node, frozenset[str]] = {}

        def symbols(node: Node) -> frozenset[str]:
            if node not in shown:
                shown[node] = _private.symbols_of(_traced(node)) & restless
            return shown[node]

        for node in nodes:
            needs = (
                symbols(node).union(*map(symbols, node.all_input_nodes)) if restless else current
            )
            if node in self.free:
                shown[node] = needs
            elif node not in self.lowered:
                yield from [group, node] if group else [node]
                group = []
            elif node.target is not operator.getitem:
                if group and needs != current:
                    yield group
                    group = []
                current = needs
                group += [node, *(user for user in node.users if user.target is operator.getitem)]
                # The layers of a model then become equal runs, which share one program.
                if needs and node.target in attention.LOWERINGS:
                    yield group
                    group = []
        if group:
            yield group

    def _free_sources(self, readers: Iterable[Node], done: set[Node]) -> list[Node]:
        found: set[Node] = set()
        stack = list(readers)
        while stack:
            for source in stack.pop().all_input_nodes:
                if source in self.free and source not in found and source not in done:
                    found.add(source)
                    stack.append(source)
        return sorted(found, key=self.positions.__getitem__)


def sources_of(piece: Run | Node) -> Sequence[Node]:
    return piece.inputs if isinstance(piece, Run) else piece.all_input_nodes


def _starts_its_storage(node: Node) -> bool:
    """A result at an offset inherits that from an input, whose storage a program does not see."""
    offsets = [_private.hint(x.storage_offset()) for x in tensors_in(_traced(node))]
    return node.target is torch.ops.aten.copy_.default or not any(offsets)


def _is_arithmetic(node: Node) -> bool:
    is_number = isinstance(_traced(node), (torch.SymInt, torch.SymFloat, torch.SymBool, int, float))
    on_tensors = any(next(tensors_in(_traced(x)), None) is not None for x in node.all_input_nodes)
    return is_number and not on_tensors and not isinstance(node.target, _private.Overload)
