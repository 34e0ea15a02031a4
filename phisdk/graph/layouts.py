"""Which images are channels-last, so that the fewest bytes are laid out afresh for kernels."""

from __future__ import annotations

from dataclasses import replace

from phisdk.core.layout import DataLayout
from phisdk.dispatch.config import Mode
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.kernel import ANY
from phisdk.dispatch.selection import select
from phisdk.graph.folding import settled_buffers
from phisdk.graph.indexing import followed
from phisdk.graph.kernels import direct_kernel
from phisdk.graph.mincut import FIRST, SECOND, cheapest_cut
from phisdk.graph.program import Buffer, Node, Program, Value, copying

_SIDES = {DataLayout.NHWC: FIRST, DataLayout.NCHW: SECOND}
_Demands = dict[int | str, DataLayout]


def _demands(ctx: KernelContext, mode: Mode) -> _Demands:
    """The layout that the kernel needs in each input slot and for "out", if it needs one."""
    kernel = select(ctx, mode).kernel
    if kernel is None or kernel.op is None:
        return {}
    found: _Demands = {}
    for key, name in [*((slot, param.name) for slot, param, _ in ctx.slots()), ("out", "out")]:
        arg = kernel.definition(ctx, name)
        layout = DataLayout.ANY if arg.layout is ANY else DataLayout(arg.layout or kernel.layout)
        if layout is not DataLayout.ANY and not arg.format:
            found[key] = layout  # type: ignore[index]
    return found


def _in(value: Value, layout: DataLayout) -> Value:
    return value.seen_as(value.meta.view(value.meta.shape, layout.strides(value.meta.shape)))


def _is_image(value: Value) -> bool:
    meta = value.meta
    distinct = meta.ndim in (4, 5) and not _in(value, DataLayout.NHWC).meta.is_contiguous
    return distinct and meta.layout is not DataLayout.ANY


def choose_layouts(program: Program, mode: Mode) -> Program:
    demands = {ctx: _demands(ctx, mode) for ctx in {node.ctx for node in program.nodes}}
    if not any(DataLayout.NHWC in found.values() for found in demands.values()):
        return program
    updated, returned, settled = program.updated(), program.returned(), settled_buffers(program)
    # A compiled region is bound to its strides.
    regions = (node for node in program.nodes if node.name == "region")
    updated.update(x.buffer for node in regions for x in (*node.reads, *node.outputs))
    images = {
        x.buffer: x for x in program.inputs.values() if _is_image(x) and x.buffer not in updated
    }
    homes = {buffer: _SIDES[image.meta.layout] for buffer, image in images.items()}
    nets = {buffer: {home} for buffer, home in homes.items()}
    needs: dict[tuple[int, int], DataLayout] = {}
    for at, node in enumerate(program.nodes):
        for slot, value in enumerate(node.inputs):
            if type(value) is Value and value.buffer in images:
                if need := _need(value, images[value.buffer], demands[node.ctx].get(slot)):
                    needs[at, slot] = need
                nets[value.buffer].add(_SIDES[need] if need else at + 2)
        for value in filter(_is_image, node.made):
            if value.buffer not in updated:
                need = (
                    value.meta.layout if value.buffer in returned else demands[node.ctx].get("out")
                )
                images[value.buffer], homes[value.buffer] = value, _SIDES[need] if need else at + 2
                nets[value.buffer] = {homes[value.buffer]}
    costs = ((net, images[x].meta.nbytes * (x not in settled)) for x, net in nets.items())
    last = cheapest_cut(len(program) + 2, costs)
    layouts = {x: DataLayout.NHWC if home in last else DataLayout.NCHW for x, home in homes.items()}

    nodes: list[Node] = []
    copies: dict[Buffer, Value] = {}

    def read(value: Value, need: DataLayout | None, reader: Node) -> Value:
        image, layout = images[value.buffer], layouts[value.buffer]
        source = _in(image, layout)
        if need and need is not layout:
            if value.buffer not in copies:
                target = Value.fresh(_in(image, need).meta)
                copy = copying(source, target, f"{reader.name} needs {need}")
                if not direct_kernel(copy.ctx, mode) and (view := followed(value, image, source)):
                    return view
                copies[value.buffer] = target
                nodes.append(replace(copy, source=reader.source))
            source = copies[value.buffer]
        view = followed(value, image, source)
        assert view
        return view

    for at, node in enumerate(program.nodes):
        inputs = [
            read(x, needs.get((at, slot)), node) if type(x) is Value and x.buffer in images else x
            for slot, x in enumerate(node.inputs)
        ]
        outputs = [_in(x, layouts[x.buffer]) if x.buffer in images else x for x in node.outputs]
        nodes.append(node.rebound(inputs, outputs))
    return program.with_nodes(nodes)


def _need(view: Value, image: Value, demand: DataLayout | None) -> DataLayout | None:
    """The layout that one reader must find `image` in."""
    if not all(followed(view, image, _in(image, layout)) for layout in _SIDES):
        return image.meta.layout
    if demand and view != image:
        return image.meta.layout
    return demand
