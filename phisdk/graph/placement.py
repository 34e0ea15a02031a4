"""Where each op runs: on its device or on the host, so that the fewest bytes cross."""

from __future__ import annotations

import enum
from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

from phisdk.core.place import CPU, Place
from phisdk.dispatch.config import Mode
from phisdk.dispatch.discovery import get_backend
from phisdk.dispatch.selection import select
from phisdk.graph.cargo import arrived, cargo_for, landing
from phisdk.graph.folding import settled_buffers
from phisdk.graph.mincut import FIRST as HOST
from phisdk.graph.mincut import SECOND as DEVICE
from phisdk.graph.mincut import cheapest_cut
from phisdk.graph.program import Buffer, Node, Program, Value, copying


def is_heavy(node: Node) -> bool:
    """Whether it stays on a device that has it, whatever that moves."""
    return any(word in node.name for word in ("matmul", "conv", "attention"))


class Fallback(NamedTuple):
    name: str
    place: Place
    reason: str


class _Rule(enum.Enum):
    HOST = enum.auto()
    DEVICE = enum.auto()
    FREE = enum.auto()
    AS_RECORDED = enum.auto()
    """It takes each argument where the user had it, and moves what it must by itself."""


def place(
    program: Program,
    mode: Mode,
) -> tuple[Program, list[Fallback]]:
    """The program with its transfers spelled out. What is kept between runs moves for nothing."""
    known = {node.ctx: node for node in program.nodes}
    rules = {ctx: _rule(node, mode) for ctx, node in known.items()}
    stays = all(
        (rules[ctx] is not _Rule.HOST or ctx.place is CPU) and _is_local(node)
        for ctx, node in known.items()
    )
    if stays:
        return program, []
    placer = _Placer(program, [rules[node.ctx] for node in program.nodes], mode)
    return placer.placed(placer.on_host(settled_buffers(program))), placer.fallbacks


def _is_local(node: Node) -> bool:
    return all(x.meta.place is node.ctx.place for x in (*node.reads, *node.outputs))


def _rule(node: Node, mode: Mode) -> _Rule:
    if node.name == "region":
        return _Rule.DEVICE
    ctx, choice = node.ctx, select(node.ctx, mode)
    if any(value.meta.place is not ctx.place for value in (*node.outputs, *node.updates)):
        return _Rule.AS_RECORDED
    if choice.route in ("fallback", "trivial") or (ctx.place is CPU and _is_local(node)):
        return _Rule.HOST
    if not _is_local(node):
        stored = get_backend(ctx.place).stores(ctx.runtime)
        if choice.route == "move" or any(x.meta.dtype not in stored for x in node.reads):
            return _Rule.AS_RECORDED
    if ctx.place is CPU:
        return _Rule.HOST
    return _Rule.DEVICE if is_heavy(node) or mode.policy == "error" else _Rule.FREE


def _side(place: Place) -> int:
    return HOST if place is CPU else DEVICE


class _Placer:
    def __init__(self, program: Program, rules: list[_Rule], mode: Mode) -> None:
        self.program, self.rules, self.mode = program, rules, mode
        self.fallbacks: list[Fallback] = []
        self.vertices = self._vertices()
        # A write in place starts a new version of a buffer, which must cross again.
        versions: Counter[Buffer] = Counter()
        self.reads: defaultdict[tuple[Buffer, int], list[tuple[Value, int]]] = defaultdict(list)
        self.homes = {x.buffer: _side(x.meta.place) for x in program.inputs.values()}
        self.wholes = {value.buffer: value for node in program.nodes for value in node.made}
        for node, rule, vertex in zip(program.nodes, rules, self.vertices, strict=True):
            fixed = rule is _Rule.AS_RECORDED
            for x in node.reads:
                self.reads[x.buffer, versions[x.buffer]].append(
                    (x, _side(x.meta.place) if fixed else vertex)
                )
            self.homes.update(
                (x.buffer, _side(x.meta.place) if fixed else vertex) for x in node.made
            )
            versions.update([value.buffer for value in node.updates])
        for value in program.outputs:
            if whole := self.wholes.get(value.buffer):
                self.reads[value.buffer, versions[value.buffer]].append(
                    (whole, _side(whole.meta.place))
                )
        self.cargo = {key: cargo_for(x for x, _ in reads) for key, reads in self.reads.items()}

    def _vertices(self) -> list[int]:
        """A vertex for each node. All that write to one buffer share a vertex: its home."""
        nodes, rules = self.program.nodes, self.rules
        leaders = list(range(len(nodes)))

        def leader(at: int) -> int:
            while leaders[at] != at:
                leaders[at] = leaders[leaders[at]]
                at = leaders[at]
            return at

        writers: dict[Buffer, int] = {}
        for at, node in enumerate(nodes):
            for value in (*node.made, *node.updates):
                leaders[leader(at)] = leader(writers.setdefault(value.buffer, at))
        outside = {value.buffer for value in self.program.inputs.values()}
        held = set()
        for at, (node, rule) in enumerate(zip(nodes, rules, strict=True)):
            writes_input = any(value.buffer in outside for value in node.updates)
            if writes_input or rule in (_Rule.DEVICE, _Rule.AS_RECORDED):
                held.add(leader(at))
        hosted = {leader(at) for at, rule in enumerate(rules) if rule is _Rule.HOST}
        vertices = []
        for at, node in enumerate(nodes):
            group = leader(at)
            if group in held and rules[at] is _Rule.HOST and node.ctx.place is not CPU:
                rules[at] = _Rule.AS_RECORDED
            vertices.append(
                _side(node.ctx.place) if group in held else HOST if group in hosted else group + 2
            )
        return vertices

    def on_host(self, settled: Container[Buffer]) -> set[int]:
        nets: dict[tuple[Value, int], set[int]] = {}
        for (buffer, version), reads in self.reads.items():
            if buffer not in settled:
                cargo = self.cargo[buffer, version]
                for value, vertex in reads:
                    nets.setdefault((cargo[value], version), {self.homes[buffer]}).add(vertex)
        costs = ((net, value.meta.nbytes) for (value, _), net in nets.items())
        return cheapest_cut(len(self.vertices) + 2, costs)

    def placed(self, on_host: set[int]) -> Program:
        nodes: list[Node] = []
        versions: Counter[Buffer] = Counter()
        places = {value.buffer: value.meta.place for value in self.program.inputs.values()}
        landed: dict[tuple[Value, int, Place], Value] = {}

        def at(value: Value, place: Place) -> Value:
            return value if value.meta.place is place else value.seen_as(value.meta.at(place))

        def fetched(value: Value, place: Place, why: str, source: str) -> Value:
            home, version = places[value.buffer], versions[value.buffer]
            if home is place:
                return at(value, place)
            cargo = self.cargo[value.buffer, version][value]
            if (cargo, version, place) not in landed:
                target = landed[cargo, version, place] = landing(cargo, place)
                nodes.append(replace(copying(at(cargo, home), target, why), source=source))
            return arrived(value, cargo, landed[cargo, version, place])

        for node, rule, vertex in zip(self.program.nodes, self.rules, self.vertices, strict=True):
            fixed = rule is _Rule.AS_RECORDED
            place = CPU if vertex in on_host and not fixed else node.ctx.place
            why = f"{node.name} runs on {place}"
            inputs = [
                fetched(x, x.meta.place if fixed else place, why, node.source)
                if type(x) is Value
                else x
                for x in node.inputs
            ]
            outputs = node.outputs if fixed else [at(value, place) for value in node.outputs]
            nodes.append(node.rebound(inputs, outputs, place=place))
            if place is not node.ctx.place:
                nodes[-1].note = self._left_device(node)
            places.update((value.buffer, value.meta.place) for value in nodes[-1].made)
            versions.update([value.buffer for value in node.updates])
        outputs = []
        for value in self.program.outputs:
            if whole := self.wholes.get(value.buffer):
                final = fetched(whole, whole.meta.place, "it is a result", "")
                value = value.moved(final.buffer)
            outputs.append(value)
        return replace(self.program, nodes=nodes, outputs=outputs)

    def _left_device(self, node: Node) -> str:
        choice = select(node.ctx, self.mode)
        if choice.route != "fallback":
            return "fewer bytes move this way"
        self.fallbacks.append(Fallback(node.name, node.ctx.place, choice.reason))
        return choice.reason
