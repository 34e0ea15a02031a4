"""Fusion, for every backend that has a kernel for formulas.

A group stays open until something outside it reads a result or overwrites an input. Open groups
therefore never depend on each other, and merging two cannot make a cycle.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from operator import attrgetter

from phisdk.dispatch.config import Mode
from phisdk.dispatch.discovery import get_backend
from phisdk.dispatch.kernel import Kernel
from phisdk.dispatch.selection import select
from phisdk.graph.epilogues import with_epilogue
from phisdk.graph.fused import fused_node
from phisdk.graph.groups import Group, merged
from phisdk.graph.kernels import direct_kernel
from phisdk.graph.members import Access, Form, combined, form_of, member_of
from phisdk.graph.program import Buffer, Node, Program, allocation
from phisdk.graph.redundancy import asserts
from phisdk.ops.scalar import Formula, walk


def fuse(program: Program, mode: Mode) -> Program:
    return program.with_nodes(_Fuser(program, mode).run())


def fuses_whole(node: Node) -> bool:
    """Whether an op without a kernel is better left whole for fusion than decomposed."""
    return node.name == "cat" and _generates(node) and form_of(node.ctx) is not None


def _generates(node: Node) -> bool:
    ctx = node.ctx
    here = all(meta.place is ctx.place for meta in ctx.tensors.values())
    return here and bool(get_backend(ctx.place).kernels(None))


def _is_generated(kernel: Kernel) -> bool:
    """A generator also registers written kernels, and fusing their ops would bypass them."""
    general = get_backend(kernel.backend).kernels(None)
    return kernel.generated and any(other.build is kernel.build for other in general)


class _Fuser:
    def __init__(self, program: Program, mode: Mode) -> None:
        self.nodes, self.mode = program.nodes, mode
        self.updated = program.updated()
        self.kept = program.returned() | self.updated
        known = {node.ctx: node for node in self.nodes}
        self.forms = {ctx: self.form(node) for ctx, node in known.items()}
        self.asserting = {x.buffer for node in self.nodes if asserts(node) for x in node.outputs}
        self.readers: Counter[Buffer | None] = Counter()
        self.fusable: Counter[Buffer | None] = Counter()
        """The readers yet to come that could join a group."""
        for node in self.nodes:
            read = {value.buffer for value in node.reads}
            self.readers.update(read)
            self.fusable.update(read if self.forms[node.ctx] else ())
        self.pending = self.readers.copy()
        self.writing: dict[Buffer | None, Group] = {}
        self.reading: defaultdict[Buffer | None, dict[Group, None]] = defaultdict(dict)
        self.products: dict[Buffer | None, int] = {}
        self.done: list[Node | None] = []

    def form(self, node: Node) -> Form | None:
        choice = select(node.ctx, self.mode)
        runs_here = choice.kernel or (choice.route == "decomposition" and fuses_whole(node))
        is_generated = bool(choice.kernel and _is_generated(choice.kernel))
        return form_of(node.ctx, is_generated) if runs_here and _generates(node) else None

    def run(self) -> list[Node]:
        for position, node in enumerate(self.nodes):
            form = self.forms[node.ctx]
            group = form and Group.of(member_of(position, node, form))
            if group and (not group.is_safe() or len(group.stores) < len(node.outputs)):
                group = None
            read = dict.fromkeys([value.buffer for value in node.reads])
            for buffer in read:
                if producer := self.writing.get(buffer):
                    joined = group and merged(producer, group, self.is_private(producer, read))
                    self.forget(producer) if joined else self.close(producer)
                    group = joined or group
            for value in node.updates:
                earlier = [*self.reading[value.buffer], self.writing.get(value.buffer)]
                for other in dict.fromkeys(filter(None, earlier)):
                    self.close(other)
            for buffer in read:
                self.pending[buffer] -= 1
                self.fusable[buffer] -= form is not None
            if group:
                self.open(group)
            else:
                self.emit(node)
        for group in dict.fromkeys(self.writing.values()):
            self.close(group)
        return [node for node in self.done if node is not None]

    def is_private(self, group: Group, read: dict[Buffer, None]) -> bool:
        pending, kept = self.pending, self.kept
        return all(pending[x] == (x in read) and x not in kept for x in group.stores)

    def open(self, group: Group) -> None:
        self.writing.update(dict.fromkeys(group.stores, group))
        if self.updated:
            for load in group.loads:
                if load.buffer in self.updated:
                    self.reading[load.buffer][group] = None
        # Waiting for nothing would only keep its inputs alive.
        if not any(map(self.fusable.__getitem__, reversed(group.stores))):
            self.close(group)

    def forget(self, group: Group) -> None:
        for buffer in group.stores:
            del self.writing[buffer]
        if self.updated:
            for load in group.loads:
                self.reading[load.buffer].pop(group, None)

    def emit(self, node: Node) -> None:
        if node.name == "matmul" and node.made:
            (buffer,) = (value.buffer for value in node.made)
            steady = not any(value.buffer in self.updated for value in node.reads)
            if steady and self.readers[buffer] and buffer not in self.kept:
                self.products[buffer] = len(self.done)
        self.done.append(node)

    def close(self, group: Group) -> None:
        self.forget(group)
        group.members.sort(key=attrgetter("position"))
        stored = [x for b, x in group.stores.items() if self.pending[b] or b in self.kept]
        # An assertion runs only where its value is computed, so one that nothing reads is stored.
        stored += [
            x
            for b, x in group.stores.items()
            if b in self.asserting and not self.readers[b] and x not in stored
        ]
        if not stored or self.as_epilogue(group, stored):
            return
        nodes = [member.node for member in group.members]
        alone = len(nodes) == 1 and select(nodes[0].ctx).kernel
        self.done += (not alone and self.as_kernel(group, stored)) or nodes

    def as_kernel(self, group: Group, stored: list[Access]) -> list[Node]:
        """Nothing, if the backend declines it."""
        exprs, operands = combined(group.members, group.shape, stored)
        shape, place = group.shape, group.place
        inputs = [x.value(shape, place) if x.__class__ is Access else x for x in operands]
        outputs = [store.value(shape, place) for store in stored]
        node = fused_node(Formula(shape, group.axes, exprs), inputs, outputs, bool(group.updates))
        kernel = direct_kernel(node.ctx, self.mode)
        is_indexed = any(x.kind in ("fetch", "position") for x in walk(exprs))
        if not kernel or (is_indexed and not kernel.generated):
            return []
        fresh = [x for x in outputs if x.buffer not in group.updates] if group.updates else []
        return [*map(allocation, fresh), _described(node, (x.node for x in group.members))]

    def as_epilogue(self, group: Group, stored: list[Access]) -> bool:
        if group.axes or group.updates or len(stored) > 1:
            return False
        nodes = [member.node for member in group.members]
        for at in sorted(
            {self.products[x.buffer] for x in group.loads if x.buffer in self.products}
        )[::-1]:
            product = self.done[at]
            assert product
            buffer = product.outputs[0].buffer
            inside = sum(any(x.buffer is buffer for x in node.reads) for node in nodes)
            if inside == self.readers[buffer]:
                node = with_epilogue(product, group, stored[0].buffer)
                if node and direct_kernel(node.ctx, self.mode):
                    self.done[at] = None
                    self.done.append(_described(node, [product, *nodes]))
                    return True
        return False


def _described(fused: Node, nodes: Iterable[Node]) -> Node:
    nodes = list(nodes)
    parts = tuple(part for node in nodes for part in node.parts or (node.name,))
    note = next((node.note for node in nodes if node.note), "")
    return replace(fused, source=nodes[-1].source, note=note, parts=parts)
