"""From one call to `Loops`: the lowering that every printer shares."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

from phisdk.codegen.loops import Fault, Loops, Lowered, Number, Operand, Step, Store
from phisdk.codegen.safety import make_safe
from phisdk.core.dtype import DataType
from phisdk.core.errors import OutOfRangeError, PhiError
from phisdk.core.meta import TensorMeta
from phisdk.core.shapes import Shape, broadcast_strides, collapse, contiguous_strides, memory_order
from phisdk.dispatch.context import KernelContext
from phisdk.ops import scalar as s
from phisdk.ops.scalar import Expr

NARROW_LIMIT = 2**31 - 2**24
"""Below this, 32-bit positions leave room for the overhang of a last block."""

Supported = Callable[[Expr], bool]


def lower(ctx: KernelContext, supported: Supported = lambda node: True) -> Lowered:
    """The loops of a formula, or of an op in `LOWERED_OPS` whose kernel takes any strides.

    Intrinsics that are not `supported` are spelled out in simpler ones.
    """
    return LOWERED_OPS.get(ctx.op.name, _formula)(ctx, supported)


class _Builder:
    """Collects operands over `shape`, then orders and merges the dimensions for all of them."""

    def __init__(self, ctx: KernelContext, shape: Shape, axes: Shape | None) -> None:
        self.ctx, self.shape, self.axes = ctx, shape, axes
        self.metas = (*ctx.outputs, *ctx.inputs)
        self.operands: dict[str, tuple[int, Shape]] = {}
        self.numbers: list[Number] = []
        self.values: dict[str, int] = {}
        self.stores: list[tuple[Any, ...]] = []
        self.faults: list[Fault] = []

    def operand(self, slot: int, strides: Shape) -> str:
        name = f"x{len(self.operands)}"
        self.operands[name] = (slot, strides)
        return name

    def load(self, slot: int, strides: Shape) -> Expr:
        return Expr("input", self.metas[slot].dtype, (), self.operand(slot, strides))

    def counter(self, dims: Shape) -> Expr:
        steps = dict(zip(dims, contiguous_strides(tuple(self.shape[d] for d in dims)), strict=True))
        strides = tuple(steps.get(dim, 0) for dim in range(len(self.shape)))
        return Expr("index", DataType.int64, (), self.operand(-1, strides))

    def number(self, slot: int, dtype: DataType) -> Expr:
        self.numbers.append(Number(f"c{len(self.numbers)}", slot, dtype))
        return Expr("number", dtype, (), self.numbers[-1].name)

    def integer(self, value: int) -> str:
        name = f"n{len(self.values)}"
        self.values[name] = value
        return name

    def size(self, value: int) -> Expr:
        return Expr("size", DataType.int64, (), self.integer(value))

    def fault(self, condition: Expr, error: type[PhiError], message: str) -> None:
        code = self.ctx.runtime.late_errors.code(error, f"{self.ctx.op}: {message}")
        self.faults.append(Fault(condition, self.integer(code)))

    def checked_offset(self, index: Expr, size: int, stride: int) -> tuple[Expr, Expr]:
        """How far `index` leads along a dimension, and whether it stays inside."""
        index = index.to(DataType.int64)
        inside = (index >= 0) & (index < self.size(size))
        self.fault(~inside, OutOfRangeError, "an index is out of bounds")
        return s.where(inside, index, 0) * self.size(stride), inside

    def assign(self, targets: list[str], values: Iterable[Expr], supported: Supported) -> None:
        """Store a value in each output."""
        safe, failures = make_safe(values, supported)
        for condition, (error, message) in failures.items():
            self.fault(condition, error, message)
        for target, value, meta in zip(targets, safe, self.ctx.outputs, strict=True):
            self.stores.append((target, value.to(meta.dtype)))

    def finish(self) -> Lowered:
        axes = self.axes or ()
        outer, outer_steps = self._merge([d for d in range(len(self.shape)) if d not in axes], 1)
        inner: tuple[str, ...] = ()
        inner_steps: list[tuple[Step, ...]] = [()] * len(self.operands)
        if self.axes is not None:
            inner, inner_steps = self._merge(list(axes), 0)
        operands = {
            name: Operand(name, slot, self.metas[slot].dtype if slot >= 0 else None, *steps)
            for (name, (slot, _)), *steps in zip(
                self.operands.items(), outer_steps, inner_steps, strict=True
            )
        }
        spans = [self.metas[slot].span for slot, _ in self.operands.values() if slot >= 0]
        loops = Loops(
            outer,
            inner,
            tuple(operands.values()),
            tuple(self.numbers),
            tuple(self.values),
            tuple(Store(operands[name], *rest) for name, *rest in self.stores),
            tuple(self.faults),
            max(math.prod(self.shape), *spans, *self.values.values()) >= NARROW_LIMIT,
        )
        return Lowered(loops, self.values)

    def _merge(self, dims: list[int], idle: int) -> tuple[tuple[str, ...], list[tuple[Step, ...]]]:
        """`dims` in memory order and merged. If none is left, one of size 1 with step `idle`."""
        shape = tuple(self.shape[dim] for dim in dims)
        strides = [tuple(full[dim] for dim in dims) for _, full in self.operands.values()]
        order = memory_order(shape, *strides)
        sizes, merged = collapse(
            [shape[i] for i in order], *([x[i] for i in order] for x in strides)
        )
        if not sizes:
            sizes, merged = (1,), [(idle,)] * len(strides)
        names = tuple(map(self.integer, sizes))
        return names, [tuple(n if n < 2 else self.integer(n) for n in steps) for steps in merged]


def _formula(ctx: KernelContext, supported: Supported) -> Lowered:
    formula, first_input = ctx.formula, len(ctx.outputs)
    reduces = formula.axes or any(node.kind in s.REDUCTIONS for node in s.walk(formula.outputs))
    builder = _Builder(ctx, formula.shape, formula.axes if reduces else None)
    targets = [builder.operand(i, formula.output_strides(m)) for i, m in enumerate(ctx.outputs)]

    def bind(node: Expr) -> Expr:
        match node.kind:
            case "input":
                strides = formula.input_strides(ctx.inputs[node.value])
                return builder.load(first_input + node.value, strides)
            case "number":
                return builder.number(first_input + node.value, node.dtype)
            case "index":
                return builder.counter(node.value)
            case "size":
                return builder.size(math.prod(formula.shape[dim] for dim in node.value))
        return node

    builder.assign(targets, s.rewrite(formula.outputs, bind), supported)
    return builder.finish()


def _fetch(
    ctx: KernelContext, source: int, dim: int, strides: Shape, index: int, index_strides: Shape
) -> Lowered:
    """Input `index` picks along `dim` of input `source`. Strides are over the output's shape."""
    (out,), x = ctx.outputs, ctx.inputs[source]
    builder = _Builder(ctx, out.shape, None)
    target = builder.operand(0, out.strides)
    size, stride = (x.shape[dim], x.strides[dim]) if x.ndim else (1, 0)
    offset, _ = builder.checked_offset(builder.load(1 + index, index_strides), size, stride)
    value = Expr("fetch", x.dtype, (offset,), builder.operand(1 + source, strides))
    builder.stores.append((target, value))
    return builder.finish()


def _without(strides: Shape, dim: int) -> Shape:
    return tuple(0 if d == dim else stride for d, stride in enumerate(strides))


def _gather(ctx: KernelContext, _: Supported) -> Lowered:
    (x, index), dim = ctx.inputs, ctx.attrs["dim"]
    return _fetch(ctx, 0, dim, _without(x.strides, dim), 1, index.strides)


def _index_select(ctx: KernelContext, _: Supported) -> Lowered:
    (x, index), dim = ctx.inputs, ctx.attrs["dim"]
    spread = tuple(sum(index.strides) if d == dim else 0 for d in range(x.ndim))
    return _fetch(ctx, 0, dim, _without(x.strides, dim), 1, spread)


def _embedding(ctx: KernelContext, _: Supported) -> Lowered:
    index, weight = ctx.inputs
    return _fetch(ctx, 1, 0, (0,) * index.ndim + weight.strides[1:], 0, (*index.strides, 0))


def _scatter(ctx: KernelContext, _: Supported) -> Lowered:
    """Only elements of one row can collide, so adding in order along it needs no atomics."""
    (x, index, source), dim, accumulate = ctx.inputs, ctx.attrs["dim"], ctx.attrs["accumulate"]
    builder = _Builder(ctx, index.shape, (dim,) if accumulate else None)
    value = builder.load(2, source.strides)
    position = builder.load(1, index.strides)
    offset, inside = builder.checked_offset(position, x.shape[dim], x.strides[dim])
    target = builder.operand(0, _without(x.strides, dim))
    builder.stores.append((target, value, offset, inside, accumulate))
    return builder.finish()


def _along_rows(ctx: KernelContext, _: Supported) -> Lowered:
    (out,), (x,) = ctx.outputs, ctx.inputs
    builder = _Builder(ctx, x.shape, (ctx.attrs["dim"],) if x.ndim else ())
    target = builder.operand(0, out.strides)
    items = builder.load(1, x.strides).to(ctx.dtype).to(ctx.dtype.compute)
    value = Expr(ctx.op.name, out.dtype.compute, (items,), ctx.attrs.get("descending"))
    builder.stores.append((target, value.to(out.dtype)))
    return builder.finish()


def lower_matmul(ctx: KernelContext, supported: Supported = lambda node: True) -> Lowered:
    """A `matmul` or `fused_matmul` as one sum for each result, which suits thin products."""
    (out,), (a, b, bias, *operands) = ctx.outputs, ctx.inputs
    builder = _Builder(ctx, (*out.shape, a.shape[-1]), (out.ndim,))
    target = builder.operand(0, (*out.strides, 0))
    left = builder.load(1, (*a.strides[:-1], 0, a.strides[-1]))
    right = builder.load(2, (*b.strides[:-2], 0, b.strides[-1], b.strides[-2]))

    def beside(slot: int, meta: TensorMeta) -> Expr:
        return builder.load(slot, (*broadcast_strides(meta.shape, meta.strides, out.shape), 0))

    value = s.sum(left * right) + beside(3, bias) if bias else s.sum(left * right)
    if body := ctx.attrs.get("body"):
        value = body(value, *(beside(slot, meta) for slot, meta in enumerate(operands, 4)))
    builder.assign([target], [value], supported)
    return builder.finish()


LOWERED_OPS: dict[str, Callable[[KernelContext, Supported], Lowered]] = {
    "gather": _gather,
    "index_select": _index_select,
    "embedding": _embedding,
    "scatter_": _scatter,
    "cumsum": _along_rows,
    "cumprod": _along_rows,
    "argsort": _along_rows,
}
