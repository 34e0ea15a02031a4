"""Dropping copies whose readers can take the source, or whose source can be made in place."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict

from phisdk.dispatch.config import Mode
from phisdk.graph.indexing import followed, shows_all
from phisdk.graph.kernels import direct_kernel
from phisdk.graph.program import Buffer, Node, Program, Value


def is_plain_copy(node: Node) -> bool:
    """Whether it copies some elements, and neither casts, moves nor broadcasts."""
    if node.name != "copy" or not node.reads or not node.outputs[0].meta.numel:
        return False
    if node.casts_its_result:
        return False
    source, target = node.reads[0].meta, node.outputs[0].meta
    return (source.place, source.dtype, source.shape) == (target.place, target.dtype, target.shape)


def drop_copies(program: Program, mode: Mode) -> Program:
    if not any(map(is_plain_copy, program.nodes)):
        return program
    return _Copies(program, mode).without()


class _Copies:
    def __init__(self, program: Program, mode: Mode) -> None:
        self.program, self.mode = program, mode
        self.nodes = dict(enumerate(program.nodes))
        self.updated, self.returned = program.updated(), program.returned()
        self.makers = {x.buffer: at for at, node in self.nodes.items() for x in node.made}
        self.readers: defaultdict[Buffer, set[int]] = defaultdict(set)
        for at, node in self.nodes.items():
            for value in node.reads:
                self.readers[value.buffer].add(at)

    def without(self) -> Program:
        for at in range(len(self.nodes)):
            node = self.nodes[at]
            if is_plain_copy(node) and node.made and node.reads[0].buffer not in self.updated:
                source, target = node.reads[0], node.outputs[0]
                if self.read_source(source, target) or self.make_target(source, target):
                    del self.nodes[at]
                    self.readers[source.buffer].discard(at)
        return self.program.with_nodes(self.nodes.values())

    def suits(self, old: Node, new: Node) -> bool:
        """Whether a call takes its new strides as they are, and as fast."""
        if new.ctx is old.ctx:
            return True
        kernel = direct_kernel(new.ctx, self.mode)
        if kernel is None or kernel.op is None:
            return kernel is not None
        pairs = zip([*old.reads, *old.outputs], [*new.reads, *new.outputs], strict=True)
        return all(_innermost(before) == _innermost(after) for before, after in pairs)

    def read_source(self, source: Value, target: Value) -> bool:
        if target.buffer in self.updated or target.buffer in self.returned:
            return False
        changed = {}
        for at in self.readers[target.buffer]:
            reader = self.nodes[at]
            views = {
                x: followed(x, target, source) for x in reader.reads if x.buffer is target.buffer
            }
            if None in views.values():
                return False
            changed[at] = reader.rebound(
                views.get(x, x) if type(x) is Value else x for x in reader.inputs
            )
            if not self.suits(reader, changed[at]):
                return False
        self.nodes |= changed
        self.readers[source.buffer].update(changed)
        return True

    def make_target(self, source: Value, target: Value) -> bool:
        at, buffer = self.makers.get(source.buffer), source.buffer
        if at is None or buffer in self.returned or len(self.readers[buffer]) > 1:
            return False
        maker = self.nodes[at]
        whole = next(value for value in maker.outputs if value.buffer is buffer)
        direct = followed(whole, source, target) if shows_all(source, whole) else None
        if direct is None:
            return False
        new = maker.rebound(outputs=[direct if x is whole else x for x in maker.outputs])
        if not self.suits(maker, new):
            return False
        self.nodes[at], self.makers[target.buffer] = new, at
        return True


def _innermost(value: Value) -> list[int]:
    pairs = zip(value.meta.shape, value.meta.strides, strict=True)
    return [dim for dim, (size, stride) in enumerate(pairs) if size > 1 and stride == 1]


def update_in_place(program: Program) -> Program:
    """Where an input is copied, changed and copied back, as a cache is, change the input."""
    touches: defaultdict[Buffer, list[int]] = defaultdict(list)
    last_write: dict[Buffer, int] = {}
    clones: dict[Buffer, int] = {}
    for at, node in enumerate(program.nodes):
        for value in (*node.reads, *node.outputs):
            touches[value.buffer].append(at)
        last_write.update((value.buffer, at) for value in node.updates)
        if node.made and is_plain_copy(node):
            clones[node.outputs[0].buffer] = at
    homes: dict[Buffer, Value] = {}
    dropped: set[int] = set()
    returned = program.returned()
    for buffer, end in last_write.items():
        back = program.nodes[end]
        start = clones.get(back.reads[0].buffer) if is_plain_copy(back) else None
        if start is None:
            continue
        (original,), (clone,) = program.nodes[start].reads, program.nodes[start].outputs
        later = touches[buffer][bisect_right(touches[buffer], start) :]
        if (
            (original, clone) == (back.outputs[0], back.reads[0])
            and original.meta is clone.meta
            and later[0] == end
            and last_write.get(clone.buffer, start) < end
            and clone.buffer not in returned
            and buffer not in clones
        ):
            homes[clone.buffer] = original
            dropped |= {start, end}
    if not homes:
        return program

    def home(value: Value) -> Value:
        original = homes.get(value.buffer)
        return value.moved(original.buffer, original.start) if original else value

    kept = (node for at, node in enumerate(program.nodes) if at not in dropped)
    return program.with_nodes(node.mapped(home) for node in kept)
