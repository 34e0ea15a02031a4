"""Strided views of a buffer, as ONNX ops on the value that the buffer holds."""

from __future__ import annotations

from typing import NamedTuple

from phisdk.core.dtype import DataType
from phisdk.core.shapes import Shape
from phisdk.dispatch.kernel import DeclinedError
from phisdk.graph.onnx.builder import Builder, OnnxNode, number, sizes
from phisdk.graph.program import Value


class Content(NamedTuple):
    """`node` has the elements of `whole`, which covers a buffer without gaps."""

    whole: Value
    node: OnnxNode


def is_same_view(a: Value, b: Value) -> bool:
    alike = (a.offset, a.meta.dtype, a.meta.shape) == (b.offset, b.meta.dtype, b.meta.shape)
    return alike and a.meta.has_strides(b.meta.strides)


def read_view(graph: Builder, content: Content, view: Value) -> OnnxNode:
    """The elements that `view` shows. It must not broadcast."""
    if is_same_view(view, content.whole):
        return content.node
    memory, offset = _in_memory_order(graph, content, view), view.offset - content.whole.offset
    shape, strides = view.meta.shape, view.meta.strides
    dims = _outermost_first(view)
    box = _as_box(content.whole.meta.numel, offset, [(shape[d], strides[d]) for d in dims])
    if box is None:
        flat = graph.reshape(memory, (content.whole.meta.numel,))
        return graph.node("Gather", [flat, _addresses(graph, view, offset)], shape)
    outer, starts, lengths = box
    part = graph.reshape(memory, outer)
    if lengths != outer:
        ends = [start + length for start, length in zip(starts, lengths, strict=True)]
        part = graph.node("Slice", [part, sizes(starts), sizes(ends)], lengths)
    if dims != sorted(dims):
        part = graph.reshape(part, tuple(shape[dim] for dim in dims))
        part = graph.transpose(part, [dims.index(dim) for dim in sorted(dims)])
    return graph.reshape(part, shape)


def write_view(graph: Builder, content: Content, view: Value, values: OnnxNode) -> Content:
    """The buffer after `values` have been written through `view`."""
    whole = content.whole
    flat = graph.reshape(_in_memory_order(graph, content, view), (whole.meta.numel,))
    if view.meta.is_dense and view.meta.numel == whole.meta.numel:
        return Content(view, values)
    addresses = _addresses(graph, view, view.offset - whole.offset)
    updates = [graph.reshape(x, (view.meta.numel,)) for x in (addresses, values)]
    written = graph.node("ScatterElements", [flat, *updates], flat.shape)
    return Content(whole.seen_as(whole.meta.view(flat.shape)), written)


def _outermost_first(view: Value) -> list[int]:
    dims = [dim for dim, size in enumerate(view.meta.shape) if size > 1]
    return sorted(dims, key=lambda dim: -view.meta.strides[dim])


def _in_memory_order(graph: Builder, content: Content, view: Value) -> OnnxNode:
    whole = content.whole
    if view.meta.dtype is not whole.meta.dtype:
        raise DeclinedError(f"ONNX cannot read {whole.meta.dtype} memory as {view.meta.dtype}")
    if not whole.meta.is_dense or view.start < whole.start or view.end > whole.end:
        raise DeclinedError("ONNX cannot address the gaps between a tensor's elements")
    if whole.meta.is_contiguous:
        return content.node
    dims = _outermost_first(whole)
    units = [dim for dim in range(whole.meta.ndim) if dim not in dims]
    return graph.transpose(content.node, units + dims)


def _as_box(
    count: int, offset: int, steps: list[tuple[int, int]]
) -> tuple[Shape, Shape, Shape] | None:
    """A shape for `count` elements in which a view is one slice, then its starts and lengths.

    `steps` are the view's sizes and strides, outermost first. None if there is no such shape.
    """
    if not steps or steps[-1][1] != 1:
        steps = [*steps, (1, 1)]
    outer, starts = [], []
    for length, stride in steps:
        size, rest = divmod(count, stride)
        start, offset = divmod(offset, stride)
        if rest or start + length > size:
            return None
        outer.append(size)
        starts.append(start)
        count = stride
    return tuple(outer), tuple(starts), tuple(length for length, _ in steps)


def _addresses(graph: Builder, view: Value, offset: int) -> OnnxNode:
    """Where each element of `view` lies in its buffer."""
    meta, total = view.meta, number(offset, DataType.int64)
    for dim, (size, stride) in enumerate(zip(meta.shape, meta.strides, strict=True)):
        positions = graph.positions(size, dim, meta.ndim)
        steps = graph.elementwise("Mul", positions, number(stride, DataType.int64))
        total = graph.elementwise("Add", total, steps)
    return total
