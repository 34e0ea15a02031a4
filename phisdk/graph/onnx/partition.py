"""Gathering the ops that an ONNX device takes into as few regions as possible."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from phisdk.core.place import Place
from phisdk.core.tensor import Tensor
from phisdk.dispatch.config import Mode
from phisdk.dispatch.discovery import get_runtime
from phisdk.dispatch.kernel import DeclinedError, Launch
from phisdk.dispatch.selection import select
from phisdk.graph.inlining import inline
from phisdk.graph.onnx.device import KERNEL_NAME, OnnxDevice
from phisdk.graph.onnx.engines import CompiledGraph
from phisdk.graph.onnx.translation import Translation
from phisdk.graph.program import Buffer, Node, Program
from phisdk.graph.redundancy import drop_dead
from phisdk.graph.regions import can_join, count_touches, region_node, stages_of


def claim_for_onnx(program: Program, mode: Mode) -> Program:
    for place in sorted({node.ctx.place for node in program.nodes if _is_on_onnx(node)}):
        program = drop_dead(inline(program, mode, _is_on_onnx))
        program = program.with_nodes(_Partitioner(program, place, mode).nodes())
    return program


def _is_on_onnx(node: Node) -> bool:
    return isinstance(node.ctx.device, OnnxDevice)


class _Partitioner:
    def __init__(self, program: Program, place: Place, mode: Mode) -> None:
        self.program, self.place, self.mode = program, place, mode
        made = [value for node in program.nodes for value in node.made]
        self.wholes = {value.buffer: value for value in (*program.inputs.values(), *made)}
        self.weights = {program.inputs[name].buffer for name in program.weights} - program.updated()
        self.touches = count_touches(program.nodes) + Counter(program.returned())

    def takes(self, node: Node) -> bool:
        if node.name == "region" or not can_join(node, self.place):
            return False
        kernel = select(node.ctx, self.mode).kernel
        return kernel is not None and kernel.name == KERNEL_NAME

    def nodes(self) -> Iterator[Node]:
        stages = stages_of(self.program.nodes, self.takes)
        self._delay_work_on_weights(stages)
        for stage in sorted(stages):
            yield from self._regions(stages[stage]) if stage % 2 else stages[stage]

    def _delay_work_on_weights(self, stages: dict[int, list[Node]]) -> None:
        """A compiler can fold such work only in the region that reads its result."""
        constant, updated = set(self.weights), self.program.updated()
        foldable = []
        for node in stages.get(1, ()):
            made = {value.buffer for value in node.made}
            if made and not made & updated and all(x.buffer in constant for x in node.reads):
                constant |= made
                foldable.append(node)
        first_read: dict[Buffer, int] = {}
        delayed = set(foldable)
        for stage in sorted(stages, reverse=True):
            for node in stages[stage]:
                if node not in delayed:
                    first_read.update((value.buffer, stage) for value in node.reads)
        for node in reversed(foldable):
            needed = min(first_read.get(value.buffer, 1) for value in node.made)
            stage = needed if needed % 2 else 1
            if stage != 1:
                stages[1].remove(node)
                stages[stage].insert(0, node)
            for value in node.reads:
                first_read[value.buffer] = min(stage, first_read.get(value.buffer, stage))

    def _regions(self, nodes: Sequence[Node]) -> Iterator[Node]:
        """One region, cut wherever the device declines a view between two nodes that it takes."""
        translation, members, reason = self._translation(), list[Node](), ""
        for node in nodes:
            try:
                translation.add(node)
            except DeclinedError as declined:
                yield from self._region(translation, members, reason)
                translation, members = self._translation(), []
                reason = f"cut before {node.name}: {declined}"
                try:
                    translation.add(node)
                except DeclinedError:
                    # It is taken only with its numbers as inputs, as in an eager call.
                    yield node
                    continue
            members.append(node)
        yield from self._region(translation, members, reason)

    def _translation(self) -> Translation:
        return Translation(get_runtime(self.place).device, self.wholes, self.weights)

    def _region(self, translation: Translation, members: list[Node], note: str) -> Iterator[Node]:
        if not members:
            return
        inside = count_touches(members)
        made = [value for node in members for value in node.made]
        outputs = [value for value in made if self.touches[value.buffer] > inside[value.buffer]]
        # After a write in place, a buffer's content may have another shape than it was made with.
        contents = [translation.contents[value.buffer] for value in outputs]
        outputs = [content.whole for content in contents]
        results = [content.node for content in contents] + [x for _, x in translation.writes]
        graph = CompiledGraph(get_runtime(self.place).device, results, translation.graph.checks)
        written = [target for target, _ in translation.writes]
        launch = _launch(graph, len(outputs), len(written))
        node = region_node(self.place, members, written, graph.sources, outputs, self.mode)
        node.ctx.attrs["launch"], node.note = launch, note
        yield node


def _launch(graph: CompiledGraph, made: int, written: int) -> Launch:
    def launch(*tensors: Tensor) -> None:
        targets = [x.array for x in tensors[: made + written]]
        # What is written in place may also be read, and must survive a failed check.
        outputs = [
            x if at < made and x.flags.c_contiguous else np.empty(x.shape, x.dtype)
            for at, x in enumerate(targets)
        ]
        inputs = tensors[made + written :]
        graph(outputs, [x.array for x in inputs], inputs)
        for target, output in zip(targets, outputs, strict=True):
            if output is not target:
                target[...] = output

    return launch
