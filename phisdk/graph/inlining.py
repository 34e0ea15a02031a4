"""Replacing a call with the calls that selection would make for it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from phisdk.core.meta import TensorMeta
from phisdk.core.tensor import Tensor
from phisdk.dispatch.config import Mode
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.selection import bind, select
from phisdk.dispatch.tracing import tracing
from phisdk.graph.program import Buffer, Drawn, Node, Program, Value, allocation, copying
from phisdk.graph.recording import Recorder


def inline(program: Program, mode: Mode, decomposes: Callable[[Node], bool]) -> Program:
    """Rewrites, and the decompositions that `decomposes` picks, become their parts."""
    return program.with_nodes(x for node in program.nodes for x in _parts(node, mode, decomposes))


def _parts(node: Node, mode: Mode, decomposes: Callable[[Node], bool]) -> Iterator[Node]:
    choice = select(node.ctx, mode)
    if choice.route == "allocate":
        yield from map(allocation, node.made)
    elif node.name == "cat" and len(node.inputs) == 1:
        last = copying(node.reads[0], node.outputs[0], has_out=node.ctx.has_out)
        yield replace(last, source=node.source)
    elif (
        choice.function and (choice.route == "rewrite" or decomposes(node)) and _stands_alone(node)
    ):
        for part in _calls_of(node, choice.function):
            yield from _parts(part, mode, decomposes)
    else:
        yield node


def spelled_out(node: Node) -> list[Node]:
    """The calls of its decomposition, whatever selection says; none if that cannot replace it."""
    function = node.ctx.op.decomposition
    return _calls_of(node, function) if function and _stands_alone(node) else []


def _calls_of(node: Node, function: Callable[..., Any]) -> list[Node]:
    inputs = [_Typed(x, repr(x)) if x.__class__ is not Value else None for x in node.inputs]
    return splice(_expansion(node.ctx, function, tuple(inputs)), node.reads, node)


def _stands_alone(node: Node) -> bool:
    """Whether the parts need none of what a call does first: moves, and care for overlap."""
    place, written = node.ctx.place, [value.buffer for value in node.updates]
    touched = [value.buffer for value in (*node.reads, *node.outputs)]
    return (
        all(value.meta.place is place for value in node.reads)
        and all(touched.count(buffer) == 1 for buffer in written)
        and not any(isinstance(x, (Drawn, TensorMeta)) for x in node.inputs)
    )


class _Typed(NamedTuple):
    """A number as a key: 0.0 is not -0.0."""

    number: Any
    text: str


@lru_cache(maxsize=1024)
def _expansion(
    ctx: KernelContext, function: Callable[..., Any], numbers: tuple[_Typed | None, ...]
) -> Program:
    recorder = Recorder()
    flat = [
        recorder.input(f"#{slot}", meta) if known is None else known.number
        for slot, (meta, known) in enumerate(zip(ctx.inputs, numbers, strict=True))
    ]
    with tracing(recorder):
        returned = bind(ctx, function)(flat)
    results: Sequence[Tensor] = returned if type(returned) is tuple else (returned,)
    return recorder.finish(results[: len(ctx.outputs)])


def splice(template: Program, arguments: Sequence[Value], replaced: Node) -> list[Node]:
    """The nodes of `template` on `arguments`, ending in the outputs of `replaced`."""
    pairs = zip(template.inputs.values(), arguments, strict=True)
    homes = {formal.buffer: (actual.buffer, actual.start) for formal, actual in pairs}
    made = {value.buffer: value for node in template.nodes for value in node.made}
    unfinished = []
    for result, output in zip(template.outputs, replaced.outputs, strict=True):
        free = result.buffer not in homes and not replaced.ctx.has_out
        if free and _is_laid_out_as(result, made[result.buffer], output.meta):
            homes[result.buffer] = (output.buffer, 0)
        else:
            unfinished.append((result, output))
    homes |= {buffer: (Buffer(), 0) for buffer in made if buffer not in homes}

    def placed(x: Any) -> Any:
        return x.moved(*homes[x.buffer]) if x.__class__ is Value else x

    nodes = [
        Node(x.ctx, tuple(map(placed, x.inputs)), tuple(map(placed, x.outputs)), replaced.source)
        for x in template.nodes
    ]
    for result, output in unfinished:
        last = copying(placed(result), output, has_out=replaced.ctx.has_out)
        nodes.append(replace(last, source=replaced.source))
    return nodes


def _is_laid_out_as(result: Value, whole: Value, meta: TensorMeta) -> bool:
    found = result.meta
    alike = (found.place, found.dtype, found.shape) == (meta.place, meta.dtype, meta.shape)
    return alike and found.has_strides(meta.strides) and whole.meta.nbytes == meta.nbytes
