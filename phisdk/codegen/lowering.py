"""From one call to its `Loops`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

from phisdk.codegen.formulas import INDEXED_OPS, formula_of, read_strides
from phisdk.codegen.loops import Fault, Loops, Lowered, Number, Operand, Step, Store
from phisdk.codegen.safety import make_safe
from phisdk.core.dtype import DataType
from phisdk.core.errors import NoKernelError, OutOfRangeError, PhiError
from phisdk.core.shapes import Shape, collapse, contiguous_strides, memory_order
from phisdk.dispatch.context import KernelContext
from phisdk.ir.tiles import TRUE
from phisdk.ops import scalar as s
from phisdk.ops.scalar import Expr

NARROW_LIMIT = 2**31 - 2**24
"""Below this, 32-bit positions leave room for the overhang of a last block."""

Supported = Callable[[Expr], bool]


def lower(ctx: KernelContext, supported: Supported = lambda node: True) -> Lowered:
    """The loops of a formula, or of an op in `LOWERED_OPS` whose kernel takes any strides.

    Intrinsics that are not `supported` are spelled out in simpler ones.
    """
    return _WITHOUT_FORMULA.get(ctx.op.name, _formula)(ctx, supported)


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

    def counter(self, strides: Shape) -> Expr:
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
            max(math.prod(self.shape), *spans, *map(abs, self.values.values())) >= NARROW_LIMIT,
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
        return names, [tuple(n if n in (0, 1) else self.integer(n) for n in x) for x in merged]


def _formula(ctx: KernelContext, supported: Supported) -> Lowered:
    formula, first_input = formula_of(ctx), len(ctx.outputs)
    if formula is None:
        raise NoKernelError(f"this call of {ctx.op} cannot be lowered to loops")
    shape = formula.shape
    reduces = formula.axes or any(node.kind in s.REDUCTIONS for node in s.walk(formula.outputs))
    builder = _Builder(ctx, shape, formula.axes if reduces else None)
    targets = [builder.operand(i, formula.output_strides(m)) for i, m in enumerate(ctx.outputs)]

    def bind_fetch(node: Expr) -> Expr:
        """The strides go to the operand, where they count in ordering and merging dimensions."""
        if node.kind != "fetch":
            return node
        (strides, start), shift, mask = node.args[0].value, *node.args[1:]
        masks = () if mask is TRUE else (mask,)
        operand = builder.operand(first_input + node.value, strides)
        return Expr("fetch", node.dtype, (shift + builder.size(start), *masks), operand)

    def bind(node: Expr) -> Expr:
        match node.kind:
            case "input":
                strides = read_strides(formula, node.value, ctx.inputs[node.value])
                return builder.load(first_input + node.value, strides)
            case "number":
                return builder.number(first_input + node.value, node.dtype)
            case "index":
                sizes = tuple(shape[dim] for dim in node.value)
                steps = dict(zip(node.value, contiguous_strides(sizes), strict=True))
                return builder.counter(tuple(steps.get(dim, 0) for dim in range(len(shape))))
            case "size" if isinstance(node.value, tuple):
                return builder.size(math.prod(shape[dim] for dim in node.value))
            case "position":
                strides, start = node.value
                return (
                    builder.counter(strides) + builder.size(start)
                    if any(strides)
                    else builder.size(start)
                )
        return node

    builder.assign(targets, s.rewrite(s.rewrite(formula.outputs, bind_fetch), bind), supported)
    return builder.finish()


def _scatter(ctx: KernelContext, _: Supported) -> Lowered:
    """Only elements of one row can collide, so adding in order along it needs no atomics."""
    (x, index, source), dim, accumulate = ctx.inputs, ctx.attrs["dim"], ctx.attrs["accumulate"]
    builder = _Builder(ctx, index.shape, (dim,) if accumulate else None)
    value = builder.load(2, source.strides)
    position = builder.load(1, index.strides).to(DataType.int64)
    inside = (position >= 0) & (position < builder.size(x.shape[dim]))
    builder.fault(~inside, OutOfRangeError, "an index is out of bounds")
    offset = s.where(inside, position, 0) * builder.size(x.strides[dim])
    target = builder.operand(0, tuple(0 if d == dim else n for d, n in enumerate(x.strides)))
    builder.stores.append((target, value, offset, inside, accumulate))
    return builder.finish()


def _scan(ctx: KernelContext, _: Supported) -> Lowered:
    (out,), (x,) = ctx.outputs, ctx.inputs
    builder = _Builder(ctx, x.shape, (ctx.attrs["dim"],) if x.ndim else ())
    target = builder.operand(0, out.strides)
    items = builder.load(1, x.strides).to(ctx.dtype).to(ctx.dtype.compute)
    builder.stores.append((target, Expr(ctx.op.name, items.dtype, (items,)).to(out.dtype)))
    return builder.finish()


_WITHOUT_FORMULA = {"scatter_": _scatter, "cumsum": _scan, "cumprod": _scan}
LOWERED_OPS = (*INDEXED_OPS, *_WITHOUT_FORMULA)
"""The ops that have no `ctx.formula`, and that `lower` takes all the same."""


def can_lower(ctx: KernelContext) -> bool:
    return ctx.op.name in _WITHOUT_FORMULA or formula_of(ctx) is not None
