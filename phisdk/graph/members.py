"""A node as scalar expressions over a space of positions, and the expressions of several joined."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from phisdk.codegen.formulas import Position, formula_of, read_strides
from phisdk.core.dtype import DataType
from phisdk.core.meta import TensorMeta
from phisdk.core.place import Place
from phisdk.core.shapes import Shape, contiguous_strides
from phisdk.dispatch.context import KernelContext
from phisdk.graph.program import Buffer, Node, Value
from phisdk.ops import scalar as s
from phisdk.ops.scalar import Expr, Formula

_INT64 = DataType.int64


class Access(NamedTuple):
    """A buffer's elements at each position. Without a buffer, the offset itself is the value."""

    buffer: Buffer | None
    dtype: DataType
    strides: Shape
    """Zero along a dimension of size 1."""
    offset: int
    span: int = 0
    """If not zero, a `fetch` may read any of this many elements from `offset` on."""

    def value(self, shape: Shape, place: Place) -> Value:
        assert self.buffer
        if self.span:
            return Value(self.buffer, TensorMeta(place, self.dtype, (self.span,)), self.offset)
        return Value(self.buffer, _compact(place, self.dtype, shape, self.strides), self.offset)


@lru_cache(maxsize=8192)
def _compact(place: Place, dtype: DataType, shape: Shape, strides: Shape) -> TensorMeta:
    sizes = tuple(size if step else 1 for size, step in zip(shape, strides, strict=True))
    meta = TensorMeta(place, dtype, sizes, strides)
    return meta.view(sizes) if meta.is_contiguous else meta


@dataclass(eq=False)
class Form:
    """What the nodes that share a context share."""

    shape: Shape
    axes: Shape
    outputs: tuple[Expr, ...]
    leaves: dict[Expr, Any]
    """The strides of each input, index and position, the value of each size, and None for a
    number or for the source of a `fetch`."""
    stores: list[Shape]
    computes: bool
    checks: bool = False
    """Whether it asserts something, and so must run at every one of its positions."""
    is_product: bool = False


class Member(NamedTuple):
    position: int
    node: Node
    form: Form
    loads: list[Any]
    """An `Access` or a number for each of the form's leaves."""
    stores: list[Access]


def canonical(shape: Shape, strides: Sequence[int]) -> Shape:
    return tuple(step if size > 1 else 0 for size, step in zip(shape, strides, strict=True))


def counting(shape: Shape, dims: Sequence[int]) -> Shape:
    """Strides that count the positions within `dims`."""
    steps = dict(zip(dims, contiguous_strides(tuple(shape[dim] for dim in dims)), strict=True))
    return canonical(shape, [steps.get(dim, 0) for dim in range(len(shape))])


@lru_cache(maxsize=8192)
def form_of(ctx: KernelContext, is_generated: bool = False) -> Form | None:
    """Only a generated kernel can fuse an op that reads at computed positions."""
    if ctx.op.name == "cat" and (halves := _halves(ctx)):
        return halves
    formula: Formula | None = formula_of(ctx) if is_generated else ctx.formula
    if formula is None or 0 in formula.shape or ctx.mutated:
        return None
    shape, outputs = formula.shape, formula.outputs
    axes = tuple(dim for dim in formula.axes if shape[dim] > 1)
    if not axes and any(node.kind in s.REDUCTIONS for node in s.walk(outputs)):
        outputs = s.rewrite(outputs, lambda x: x.args[0] if x.kind in s.REDUCTIONS else x)
    outputs = tuple(x.to(meta.dtype) for x, meta in zip(outputs, ctx.outputs, strict=True))
    outputs = s.rewrite(outputs, _with_source)
    leaves: dict[Expr, Any] = {}
    for node in s.walk(outputs):
        match node.kind:
            case "input":
                strides = read_strides(formula, node.value, ctx.inputs[node.value])
                leaves[node] = canonical(shape, strides)
            case "position":
                leaves[node] = canonical(shape, node.value.strides)
            case "index":
                leaves[node] = counting(shape, node.value)
            case "size":
                leaves[node] = math.prod(shape[dim] for dim in node.value)
            case "number" | "source":
                leaves[node] = None
    stores = [canonical(shape, formula.output_strides(meta)) for meta in ctx.outputs]
    checks = any(node.kind == "checked" for node in s.walk(outputs))
    is_product = bool(axes) and ctx.formula is None
    return Form(shape, axes, outputs, leaves, stores, ctx.op.computes, checks, is_product)


def _with_source(node: Expr) -> Expr:
    """Makes the tensor that a `fetch` reads a leaf like the others, until its slot is known."""
    if node.kind != "fetch":
        return node
    return Expr("fetch", node.dtype, (*node.args, Expr("source", node.dtype, (), node.value)))


def _halves(ctx: KernelContext) -> Form | None:
    """Two equal halves side by side, as a rotary embedding joins them, are a choice by position.

    Unlike a `fetch`, that lets the ops that make the halves fuse too.
    """
    (out,), dim = ctx.outputs, ctx.attrs["dim"]
    if len(ctx.inputs) != 2 or len({(x.shape, x.dtype) for x in ctx.inputs}) > 1:
        return None
    half = ctx.inputs[0].shape
    shape = (*half[:dim], 2, *half[dim:])

    def spread(strides: Shape, step: int) -> Shape:
        return canonical(shape, (*strides[:dim], step, *strides[dim:]))

    leaves = {s.load(slot, x): spread(x.strides, 0) for slot, x in enumerate(ctx.inputs)}
    chosen = s.where(s.index((dim,)).eq(0), *leaves).to(out.dtype)
    leaves[s.index((dim,))] = counting(shape, (dim,))
    stores = [spread(out.strides, out.strides[dim] * half[dim])]
    return Form(shape, (), (chosen,), leaves, stores, False)


def member_of(position: int, node: Node, form: Form) -> Member:
    loads = []
    for leaf, detail in form.leaves.items():
        if leaf.kind == "input":
            value = node.inputs[leaf.value]
            loads.append(Access(value.buffer, leaf.dtype, detail, value.offset))
        elif leaf.kind == "source":
            value, still = node.inputs[leaf.value], (0,) * len(form.shape)
            loads.append(Access(value.buffer, leaf.dtype, still, value.offset, value.meta.span))
        elif leaf.kind in ("index", "position"):
            loads.append(
                Access(None, _INT64, detail, leaf.value.start if leaf.kind == "position" else 0)
            )
        else:
            loads.append(node.inputs[leaf.value] if detail is None else detail)
    pairs = zip(node.outputs, form.stores, strict=True)
    stores = [Access(x.buffer, x.meta.dtype, strides, x.offset) for x, strides in pairs]
    return Member(position, node, form, loads, stores)


def combined(
    members: Sequence[Member], shape: Shape, stored: Sequence[Access]
) -> tuple[tuple[Expr, ...], list[Any]]:
    """The expression for each of `stored`, and the accesses and numbers in their slots."""
    slots: dict[Hashable, int] = {}
    operands: list[Any] = []
    latest: dict[Access, tuple[int, int]] = {}
    wiring = []
    for position, member in enumerate(members):
        sources: list[Any] = []
        for leaf, load in zip(member.form.leaves, member.loads, strict=True):
            is_access = load.__class__ is Access
            if leaf.kind == "position":
                sources.append(Position(load.strides, load.offset).node)
            elif is_access and load.buffer is None:
                sources.append(_counter(shape, load))
            elif is_access and load in latest:
                sources.append(latest[load])
            else:
                sources.append(slots.setdefault(load if is_access else repr(load), len(slots)))
                if len(slots) > len(operands):
                    operands.append(load)
        wiring.append((member.form, tuple(sources)))
        latest.update((store, (position, at)) for at, store in enumerate(member.stores))
    return _wired(tuple(wiring), tuple(latest[store] for store in stored)), operands


def _counter(shape: Shape, access: Access) -> Expr:
    dims = tuple(dim for dim, step in enumerate(access.strides) if step)
    if dims and access.strides == counting(shape, dims) and not access.offset:
        return s.index(dims)
    terms = (s.index((dim,)) * access.strides[dim] for dim in dims)
    return sum(terms, s.const(access.offset).to(_INT64))


@lru_cache(maxsize=2048)
def _wired(wiring: tuple[tuple[Form, Any], ...], results: Any) -> tuple[Expr, ...]:
    """A source is a slot, an expression, or the position of a member and of one of its outputs."""
    made: list[tuple[Expr, ...]] = []
    for form, sources in wiring:
        bound: dict[Expr, Expr] = {}
        unrounded: set[Expr] = set()
        for leaf, source in zip(form.leaves, sources, strict=True):
            if isinstance(source, int):
                kind = leaf.kind if leaf.kind in ("input", "source") else "number"
                bound[leaf] = Expr(kind, leaf.dtype, (), source)
            elif isinstance(source, Expr):
                bound[leaf] = source
            else:
                bound[leaf] = made[source[0]][source[1]]
                unrounded.update([leaf] if wiring[source[0]][0].computes else ())
        for node, widens in _steps(form):
            if widens and node.args[0] in unrounded and bound[node.args[0]].kind == "cast":
                bound[node] = bound[node.args[0]].args[0].to(node.dtype)
            elif node.kind == "fetch":
                *args, tensor = (bound[arg] for arg in node.args)
                bound[node] = Expr("fetch", node.dtype, tuple(args), tensor.value)
            else:
                bound[node] = (
                    node.with_args([bound[arg] for arg in node.args]) if node.args else node
                )
        made.append(tuple([bound[root] for root in form.outputs]))
    return tuple(made[member][output] for member, output in results)


@lru_cache(maxsize=8192)
def _steps(form: Form) -> list[tuple[Expr, bool]]:
    """The inner nodes, and whether each widens a narrow float that need never have been rounded.

    A comparison sees rounded values, as it would see them in memory.
    """
    floats = all(root.dtype.is_float for root in form.outputs)

    def widens(node: Expr) -> bool:
        narrow = (
            node.kind == "cast" and node.args[0].dtype.is_float and node.args[0].dtype.itemsize < 4
        )
        return floats and narrow and node.dtype is DataType.float32

    return [(node, widens(node)) for node in s.walk(form.outputs) if node not in form.leaves]
