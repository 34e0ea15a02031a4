"""A node as scalar expressions over a space of positions, and the expressions of several joined."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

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

    def value(self, shape: Shape, place: Place) -> Value:
        assert self.buffer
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
    """The strides of each input and index, the value of each size, and None for a number."""
    stores: list[Shape]
    computes: bool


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
def form_of(ctx: KernelContext) -> Form | None:
    if ctx.op.name == "cat":
        return _halves(ctx)
    formula: Formula | None = ctx.formula
    if formula is None or 0 in formula.shape or ctx.mutated:
        return None
    shape, outputs = formula.shape, formula.outputs
    axes = tuple(dim for dim in formula.axes if shape[dim] > 1)
    if not axes and any(node.kind in s.REDUCTIONS for node in s.walk(outputs)):
        outputs = s.rewrite(outputs, lambda x: x.args[0] if x.kind in s.REDUCTIONS else x)
    outputs = tuple(x.to(meta.dtype) for x, meta in zip(outputs, ctx.outputs, strict=True))
    leaves: dict[Expr, Any] = {}
    for node in s.walk(outputs):
        match node.kind:
            case "input":
                leaves[node] = canonical(shape, formula.input_strides(ctx.inputs[node.value]))
            case "index":
                leaves[node] = counting(shape, node.value)
            case "size":
                leaves[node] = math.prod(shape[dim] for dim in node.value)
            case "number":
                leaves[node] = None
    stores = [canonical(shape, formula.output_strides(meta)) for meta in ctx.outputs]
    return Form(shape, axes, outputs, leaves, stores, ctx.op.computes)


def _halves(ctx: KernelContext) -> Form | None:
    """Two equal halves side by side, as a rotary embedding joins them, are a choice by position."""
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
        elif leaf.kind == "index":
            loads.append(Access(None, _INT64, detail, 0))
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
        for load in member.loads:
            is_access = load.__class__ is Access
            if is_access and load.buffer is None:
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
                bound[leaf] = Expr(
                    "input" if leaf.kind == "input" else "number", leaf.dtype, (), source
                )
            elif isinstance(source, Expr):
                bound[leaf] = source
            else:
                bound[leaf] = made[source[0]][source[1]]
                unrounded.update([leaf] if wiring[source[0]][0].computes else ())
        for node, widens in _steps(form):
            if widens and node.args[0] in unrounded and bound[node.args[0]].kind == "cast":
                bound[node] = bound[node.args[0]].args[0].to(node.dtype)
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
