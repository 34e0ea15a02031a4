"""Work on constants and weights alone, taken out of a program and kept between its runs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from phisdk.core.tensor import Tensor
from phisdk.dispatch.config import MODE, Mode
from phisdk.graph.program import Buffer, Drawn, Node, Program, Value
from phisdk.graph.replay import Replay
from phisdk.graph.scope import Recipe
from phisdk.ops import scalar as s

SMALL_CONSTANT = 64 << 10
"""A result is kept if it is at most this many bytes, or no larger than what it is made from."""
ANCHOR = "@anchor"
"""The variable whose lifetime bounds that of constants, which have no other source."""


def settled_buffers(program: Program) -> set[Buffer]:
    """The weights, and the buffers that depend only on weights and constants."""
    changing = program.updated()
    weights = {program.inputs[name].buffer for name in program.weights}
    # A program that updates weights is a step of training, after which nothing kept would hold.
    training = not weights.isdisjoint(changing)
    changing |= program.returned() - weights
    settled = weights - changing
    for node in program.nodes:
        if not all(value.buffer in settled for value in node.reads):
            continue
        if node.updates or not node.ctx.op.initializes or Drawn in map(type, node.inputs):
            continue
        moves = node.name == "copy" and any(x.meta.place is not node.ctx.place for x in node.reads)
        allowance = sum(value.end - value.start for value in node.reads)
        small = all(x.meta.nbytes <= max(allowance, SMALL_CONSTANT) for x in node.outputs)
        made = [value.buffer for value in node.outputs]
        if (moves or (small and not training)) and changing.isdisjoint(made):
            settled.update(made)
    return settled


def fold(program: Program) -> tuple[Program, dict[str, Recipe], list[Node]]:
    """The rest of the program, recipes for its new inputs, and the nodes that those run."""
    settled = settled_buffers(program)
    folded: list[Node] = []
    rest: list[Node] = []
    for node in program.nodes:
        (folded if node.made and node.made[0].buffer in settled else rest).append(node)
    if not folded:
        return program, {}, []
    makers = {x.buffer: (at, x) for at, node in enumerate(folded) for x in node.outputs}
    read = {value.buffer for node in rest for value in node.reads}
    kept = {f"@kept{i}": x for i, (_, x) in enumerate(makers.values()) if x.buffer in read}
    inputs = program.inputs | kept
    names = {value.buffer: name for name, value in inputs.items()}
    recipes = {}
    for name, result in kept.items():
        positions, sources, stack = set(), {}, [makers[result.buffer][0]]
        while stack:
            positions.add(at := stack.pop())
            for value in folded[at].reads:
                if value.buffer in names:
                    sources[names[value.buffer]] = inputs[names[value.buffer]]
                elif makers[value.buffer][0] not in positions:
                    stack.append(makers[value.buffer][0])
        nodes = [folded[at] for at in sorted(positions)]
        recipes[name] = _recipe(_apart(Program(sources, nodes, [result])))
    weights = program.weights | kept.keys()
    return replace(program, inputs=inputs, nodes=rest, weights=weights), recipes, folded


def _apart(part: Program) -> Program:
    """A node may make several results, of which another recipe keeps one that this one reads."""
    made = {value.buffer for node in part.nodes for value in node.made}
    return replace(part, inputs={k: x for k, x in part.inputs.items() if x.buffer not in made})


class Part:
    """Nodes that read only weights, to be run apart from the rest of their program."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._replays: dict[Mode, Replay] = {}
        self._may_fault = {node.ctx.runtime for node in program.nodes if _can_fault(node)}
        self.sources = tuple(program.inputs) or (ANCHOR,)

    def key(self, purpose: Hashable = None) -> Hashable:
        """The same for the parts of any programs that do the same to their sources."""
        numbers: dict[Buffer, int] = {}

        def canonical(x: Any) -> Hashable:
            if type(x) is not Value:
                return repr(x)
            return numbers.setdefault(x.buffer, len(numbers)), x.meta, x.offset

        part = self._program
        structure = (
            *map(canonical, part.inputs.values()),
            *((node.ctx, *map(canonical, (*node.inputs, *node.outputs))) for node in part.nodes),
            *map(canonical, part.outputs),
        )
        return _token((structure, purpose))

    def run(self, sources: Sequence[Tensor]) -> Sequence[Tensor]:
        mode = MODE.get()
        if mode not in self._replays:
            self._replays[mode] = Replay(self._program, mode)
        results = self._replays[mode](list(sources[: len(self._program.inputs)]))
        # Kept after a fault such as a bad index, a result would hide that from every later run.
        for runtime in self._may_fault:
            runtime.synchronize()
        return results


def _can_fault(node: Node) -> bool:
    """Only an index, an integer divisor or an explicit check raises on account of a value."""
    exprs = s.walk(node.ctx.formula.outputs) if node.ctx.formula else ()
    floats = all(value.meta.dtype.is_float for value in node.reads)
    return not floats or any(expr.kind == "checked" for expr in exprs)


def _recipe(program: Program) -> Recipe:
    part = Part(program)

    def make(*sources: Tensor) -> Tensor:
        (result,) = part.run(sources)
        # No one else can reach this memory, even on the host.
        result.storage.shared = False
        return result

    return Recipe(part.sources, part.key(), make)


@lru_cache(maxsize=4096)
def _token(structure: Hashable) -> object:
    """Hashing the structure itself on each run would cost more than a launch."""
    return object()
