"""The ops that ONNX has an operator for. If a rule declines, the formula of its op is tried."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from phisdk.core.dtype import DataType
from phisdk.core.errors import OutOfRangeError
from phisdk.core.shapes import Shape, broadcast_shapes
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.kernel import DeclinedError
from phisdk.graph.onnx.builder import Builder, OnnxNode, number, sizes
from phisdk.graph.onnx.formulas import with_nan
from phisdk.graph.program import Value
from phisdk.ops._windows import Window


class Reader(Protocol):
    graph: Builder

    def read(self, value: Any, dtype: DataType | None = None) -> OnnxNode: ...

    def read_unexpanded(self, value: Any, dtype: DataType | None = None) -> OnnxNode: ...


Rule = Callable[..., OnnxNode]
"""`rule(reader, ctx, *inputs)` gives the op's result, or the new value of what it mutates."""
_R = TypeVar("_R", bound=Rule)

RULES: dict[str, Rule] = {}


def _translates(*names: str) -> Callable[[_R], _R]:
    def register(rule: _R) -> _R:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _require(condition: object, lacking: str) -> None:
    if not condition:
        raise DeclinedError(f"ONNX has no {lacking}")


def _shape(ctx: KernelContext) -> Shape:
    return ctx.outputs[0].shape


def apply_operator(
    reader: Reader, ctx: KernelContext, op_type: str, values: Any, /, **attributes: Any
) -> OnnxNode:
    """One node with the op's result, on those of `values` that are present, in the op's dtype."""
    graph = reader.graph
    inputs = [reader.read(value, ctx.dtype) for value in values if value is not None]
    return graph.widening(lambda *xs: graph.node(op_type, xs, _shape(ctx), **attributes), *inputs)


@_translates("relu", "sigmoid", "gelu", "leaky_relu")
def _activation(reader: Reader, ctx: KernelContext, x: Value) -> OnnxNode:
    attributes = {{"negative_slope": "alpha"}.get(k, k): v for k, v in ctx.attrs.items()}
    # ONNX keeps a float attribute in 32 bits.
    _require("alpha" not in attributes or ctx.dtype is not DataType.float64, "float64 slope")
    return apply_operator(reader, ctx, ctx.op.name.title().replace("_", ""), [x], **attributes)


@_translates("silu")
def _silu(reader: Reader, ctx: KernelContext, x: Value) -> OnnxNode:
    graph, wide = reader.graph, reader.read(x, ctx.dtype.compute)
    return graph.elementwise("Mul", wide, graph.elementwise("Sigmoid", wide))


@_translates("softmax", "log_softmax")
def _softmax(reader: Reader, ctx: KernelContext, x: Value) -> OnnxNode:
    _require(x.meta.ndim, "softmax of a scalar")
    op_type = ctx.op.name.title().replace("_", "")
    return apply_operator(reader, ctx, op_type, [x], axis=ctx.attrs["dim"])


@_translates("mean")
def _mean(reader: Reader, ctx: KernelContext, x: Value) -> OnnxNode:
    graph = reader.graph
    wide = graph.cast(reader.read(x, ctx.dtype), ctx.dtype.compute)
    return graph.reshape(graph.reduce("ReduceMean", wide, ctx.attrs["dim"]), _shape(ctx))


def _affine(reader: Reader, value: Value | None, fill: int, shape: Shape) -> OnnxNode:
    if value is None:
        return reader.graph.expand(number(fill, DataType.float32), shape)
    return reader.read(value, DataType.float32)


@_translates("layer_norm")
def _layer_norm(reader: Reader, ctx: KernelContext, x: Value, weight: Any, bias: Any) -> OnnxNode:
    dtype, shape = ctx.dtype.compute, ctx.attrs["normalized_shape"]
    _require(dtype is DataType.float32, "float64 epsilon")
    inputs = [reader.read(x, dtype), _affine(reader, weight, 1, shape)]
    inputs += [reader.read(bias, dtype)] if bias else []
    options = {"axis": -len(shape), "epsilon": ctx.attrs["eps"]}
    return reader.graph.node("LayerNormalization", inputs, _shape(ctx), **options)


@_translates("batch_norm_inference")
def _batch_norm(reader: Reader, ctx: KernelContext, *values: Any) -> OnnxNode:
    _require(ctx.dtype.compute is DataType.float32, "float64 epsilon")
    x, mean, variance = (reader.read(value, ctx.dtype.compute) for value in values[:3])
    scale = _affine(reader, values[3], 1, mean.shape)
    shift = _affine(reader, values[4], 0, mean.shape)
    inputs = x, scale, shift, mean, variance
    return reader.graph.node("BatchNormalization", inputs, x.shape, epsilon=ctx.attrs["eps"])


def _transposed(matrix: Value) -> Value:
    meta = matrix.meta
    return matrix.seen_as(meta.view(meta.shape[::-1], meta.strides[::-1]))


@_translates("matmul")
def _matmul(reader: Reader, ctx: KernelContext, a: Value, b: Value, bias: Any) -> OnnxNode:
    graph = reader.graph
    if a.meta.ndim == 2 and ctx.dtype.is_float:
        # A linear layer's weight then stays as it is stored.
        flipped = not b.meta.is_contiguous and _transposed(b).meta.is_contiguous
        operands = a, _transposed(b) if flipped else b, bias
        try:
            return apply_operator(reader, ctx, "Gemm", operands, transB=int(flipped))
        except DeclinedError:
            pass
    if bias is None:
        return apply_operator(reader, ctx, "MatMul", (a, b))
    x, y, shift = (reader.read(value, ctx.dtype.compute) for value in (a, b, bias))
    return graph.elementwise("Add", graph.node("MatMul", [x, y], _shape(ctx)), shift)


@_translates("conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d")
def _convolution(reader: Reader, ctx: KernelContext, *values: Any) -> OnnxNode:
    _require(ctx.dtype.is_float, "integer convolution")
    attrs = ctx.attrs
    options = {
        "kernel_shape": values[1].meta.shape[2:],
        "strides": attrs["stride"],
        "pads": attrs["padding"] * 2,
        "dilations": attrs["dilation"],
        "group": attrs["groups"],
    }
    if "output_padding" not in attrs:
        return apply_operator(reader, ctx, "Conv", values, **options)
    extra = attrs["output_padding"]
    within = all(n < stride for n, stride in zip(extra, attrs["stride"], strict=True))
    _require(within, "output padding of a stride or more")
    return apply_operator(reader, ctx, "ConvTranspose", values, output_padding=extra, **options)


@_translates("max_pool2d", "max_pool3d", "avg_pool2d", "avg_pool3d")
def _pool(reader: Reader, ctx: KernelContext, value: Value) -> OnnxNode:
    graph, rank, attrs = reader.graph, int(ctx.op.name[-2]), ctx.attrs
    window, shape = Window.of(rank, attrs["kernel_size"], attrs), _shape(ctx)
    sides = value.meta.shape[-rank:], shape[-rank:], window.stride, window.reach, window.padding
    for size, count, stride, reach, border in zip(*sides, strict=True):
        inside = (count - 1) * stride + reach <= size + 2 * border
        _require(inside, "window that overhangs as PyTorch's does")
    _require(ctx.dtype.is_float and not attrs.get("divisor_override"), "such pooling")
    batch = (1,) * (rank + 2 - len(shape))
    x = graph.reshape(reader.read(value, ctx.dtype.compute), batch + value.meta.shape)
    options = {"kernel_shape": window.size, "strides": window.stride, "pads": window.padding * 2}

    def maximum(y: OnnxNode) -> OnnxNode:
        return graph.node("MaxPool", [y], batch + shape, dilations=window.dilation, **options)

    if "dilation" in attrs:
        return graph.reshape(with_nan(graph, maximum(x), x, maximum), shape)
    padded = int(attrs["count_include_pad"])
    means = graph.node("AveragePool", [x], batch + shape, count_include_pad=padded, **options)
    return graph.reshape(means, shape)


@_translates("cat")
def _cat(reader: Reader, ctx: KernelContext, *values: Value) -> OnnxNode:
    return apply_operator(reader, ctx, "Concat", values, axis=ctx.attrs["dim"])


@_translates("pad")
def _pad(reader: Reader, ctx: KernelContext, x: Value, fill: Any) -> OnnxNode:
    graph, widths = reader.graph, ctx.attrs["widths"]
    _require(min(widths, default=-1) >= 0, "padding that crops")
    widths += (0,) * (2 * x.meta.ndim - len(widths))
    pads = sizes(widths[::2][::-1] + widths[1::2][::-1])
    inputs = reader.read(x), reader.read(fill, ctx.dtype)
    return graph.widening(lambda y, v: graph.node("Pad", [y, pads, v], _shape(ctx)), *inputs)


def _checked_index(reader: Reader, value: Value, size: int) -> OnnxNode:
    """ONNX counts a negative index from the end, and does not say what a larger one does."""
    graph, index = reader.graph, reader.read_unexpanded(value, DataType.int64)
    zero, end = number(0, DataType.int64), number(size, DataType.int64)
    bounds = graph.elementwise("LessOrEqual", zero, index), graph.elementwise("Less", index, end)
    inside = graph.elementwise("And", *bounds)
    graph.check(inside, OutOfRangeError, "an index is out of bounds")
    return graph.expand(graph.where(inside, index, zero), value.meta.shape)


@_translates("gather")
def _gather(reader: Reader, ctx: KernelContext, x: Value, index: Value) -> OnnxNode:
    dim = ctx.attrs["dim"]
    inputs = reader.read(x), _checked_index(reader, index, x.meta.shape[dim])
    return reader.graph.node("GatherElements", inputs, _shape(ctx), axis=dim)


@_translates("index_select")
def _index_select(reader: Reader, ctx: KernelContext, x: Value, index: Value) -> OnnxNode:
    _require(x.meta.ndim, "index into a scalar")
    graph, dim = reader.graph, ctx.attrs["dim"]
    positions = graph.reshape(_checked_index(reader, index, x.meta.shape[dim]), (index.meta.numel,))
    return graph.node("Gather", [reader.read(x), positions], _shape(ctx), axis=dim)


@_translates("embedding")
def _embedding(reader: Reader, ctx: KernelContext, index: Value, table: Value) -> OnnxNode:
    inputs = reader.read(table), _checked_index(reader, index, table.meta.shape[0])
    return reader.graph.node("Gather", inputs, _shape(ctx))


@_translates("scatter_")
def _scatter(reader: Reader, ctx: KernelContext, x: Value, index: Value, source: Value) -> OnnxNode:
    graph, dim, adds = reader.graph, ctx.attrs["dim"], ctx.attrs["accumulate"]
    positions = _checked_index(reader, index, x.meta.shape[dim])
    dtype = ctx.dtype.compute if adds else ctx.dtype
    inputs = reader.read(x, dtype), positions, reader.read(source, dtype)
    reduction = "add" if adds else "none"
    return graph.node("ScatterElements", inputs, x.meta.shape, axis=dim, reduction=reduction)


@_translates("cumsum")
def _cumsum(reader: Reader, ctx: KernelContext, value: Value) -> OnnxNode:
    graph = reader.graph
    x = graph.cast(reader.read(value, ctx.dtype), ctx.dtype.compute)
    axis = number(ctx.attrs["dim"], DataType.int64)
    return graph.widening(lambda y: graph.node("CumSum", [y, axis], y.shape), x) if x.shape else x


@_translates("argsort")
def _argsort(reader: Reader, ctx: KernelContext, value: Value) -> OnnxNode:
    _require(value.meta.ndim, "order of a scalar")
    graph, dim, x = reader.graph, ctx.attrs["dim"], reader.read(value, ctx.dtype.compute)
    count, largest = sizes([x.shape[dim]]), int(ctx.attrs["descending"])

    def order_of(keys: OnnxNode) -> OnnxNode:
        return graph.node("TopK", [keys, count], x.shape, DataType.int64, axis=dim, largest=largest)

    def taken(y: OnnxNode, order: OnnxNode) -> OnnxNode:
        return graph.node("GatherElements", [y, order], x.shape, axis=dim)

    if not x.dtype.is_float:
        return graph.widening(order_of, x)
    # TopK is stable but has no order for NaN, so a second pass moves those to their end.
    is_nan = graph.elementwise("IsNaN", x)
    order = order_of(graph.where(is_nan, number(0, x.dtype), x))
    return taken(order, order_of(taken(graph.cast(is_nan, x.dtype), order)))


@_translates("scaled_dot_product_attention")
def _attention(reader: Reader, ctx: KernelContext, *values: Any) -> OnnxNode:
    graph, attrs, dtype = reader.graph, ctx.attrs, ctx.dtype.compute
    query, key, value = (reader.read(x, dtype) for x in values[:3])
    queries = _shape(ctx)[:-1]
    rows = queries
    if attrs["enable_gqa"]:
        # The query heads that share a key head become more rows, so keys are never repeated.
        rows = (*queries[:-2], key.shape[-3], queries[-2] // key.shape[-3] * queries[-1])

    def product(x: OnnxNode, y: OnnxNode) -> OnnxNode:
        grouped = graph.reshape(graph.expand(x, (*queries, x.shape[-1])), (*rows, x.shape[-1]))
        batch = broadcast_shapes(rows[:-1], y.shape[:-2])
        made = graph.node("MatMul", [grouped, y], (*batch, rows[-1], y.shape[-1]))
        return graph.reshape(made, (*queries, y.shape[-1]))

    rank = len(key.shape)
    scores = product(query, graph.transpose(key, [*range(rank - 2), rank - 1, rank - 2]))
    scale = 1 / math.sqrt(query.shape[-1]) if attrs["scale"] is None else attrs["scale"]
    scores = _masked(reader, ctx, graph.elementwise("Mul", scores, number(scale, dtype)), values[3])
    weights = graph.node("Softmax", [scores], scores.shape, axis=-1)
    if not attrs["as_written"]:
        hidden = _is_all_hidden(graph, scores)
        weights = graph.where(hidden, number(0, dtype), weights)
    return product(weights, value)


def _masked(reader: Reader, ctx: KernelContext, scores: OnnxNode, value: Value | None) -> OnnxNode:
    graph, hidden = reader.graph, number(-math.inf, scores.dtype)
    mask = None if value is None else reader.read_unexpanded(value)
    if mask and mask.dtype is not DataType.bool:
        scores = graph.elementwise("Add", scores, graph.cast(mask, scores.dtype))
    elif mask and ctx.attrs["as_written"]:
        scores = graph.where(mask, scores, hidden)
    elif mask:
        bias = graph.where(mask, number(0, scores.dtype), hidden)
        scores = graph.elementwise("Add", scores, bias)
    if ctx.attrs["is_causal"]:
        row, column = (graph.positions(scores.shape[dim - 2], dim, 2) for dim in (0, 1))
        visible = graph.elementwise("LessOrEqual", column, row)
        scores = graph.where(visible, scores, hidden)
    return scores


def _is_all_hidden(graph: Builder, scores: OnnxNode) -> OnnxNode:
    """Whether a row is nothing but -inf. The sum sees a NaN that the maximum may pass over."""
    lowest, axes = number(-math.inf, scores.dtype), [len(scores.shape) - 1]
    reduced = (graph.reduce(op_type, scores, axes) for op_type in ("ReduceMax", "ReduceSum"))
    return graph.elementwise("And", *(graph.elementwise("Equal", x, lowest) for x in reduced))
