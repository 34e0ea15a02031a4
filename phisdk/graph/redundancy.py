"""Dropping ops that repeat an earlier one, and ops whose results nothing reads."""

from __future__ import annotations

from typing import Any

from phisdk.graph.program import Buffer, Node, Program, Value
from phisdk.ops.scalar import walk


def drop_common(program: Program) -> Program:
    updated, returned = program.updated(), program.returned()
    seen: dict[Any, Node] = {}
    same: dict[Buffer, Buffer] = {}
    nodes = []
    for node in program.nodes:
        if any(value.buffer in same for value in node.reads):
            node = node.mapped(lambda x: x.moved(same.get(x.buffer, x.buffer)))
        pure = not node.updates and not any(value.buffer in updated for value in node.reads)
        if pure and not any(value.buffer in updated for value in node.outputs):
            # repr tells 0.0 from -0.0.
            key = (node.ctx, *[x if x.__class__ is Value else repr(x) for x in node.inputs])
            first = seen.setdefault(key, node)
            if first is not node and not any(x.buffer in returned for x in node.outputs):
                pairs = zip(node.outputs, first.outputs, strict=True)
                same.update((mine.buffer, theirs.buffer) for mine, theirs in pairs)
                continue
        nodes.append(node)
    return program.with_nodes(nodes)


def asserts(node: Node) -> bool:
    """Whether its formula checks values, which it must do even if nothing reads its result."""
    formula = node.ctx.formula
    return bool(formula) and any(x.kind == "checked" for x in walk(formula.outputs))


def drop_dead(program: Program) -> Program:
    needed = program.returned() | {value.buffer for value in program.inputs.values()}
    nodes = []
    for node in reversed(program.nodes):
        if any(value.buffer in needed for value in (*node.outputs, *node.updates)) or asserts(node):
            nodes.append(node)
            needed.update([value.buffer for value in (*node.reads, *node.updates)])
    return program.with_nodes(reversed(nodes))
