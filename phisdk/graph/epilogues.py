"""Elementwise work on a matrix product, done before the product is stored."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.discovery import get_backend
from phisdk.dispatch.op import OPS
from phisdk.graph.groups import Group
from phisdk.graph.indexing import shows_all
from phisdk.graph.members import Access, canonical, combined
from phisdk.graph.program import Buffer, Drawn, Node
from phisdk.ops import scalar as s
from phisdk.ops.scalar import Expr


@dataclass(frozen=True)
class Epilogue:
    """The body of a `fused_matmul`. Slot 0 of `result` is the product; the operands follow."""

    result: Expr = field(repr=False)

    def __call__(self, product: Expr, *operands: Expr) -> Expr:
        def bind(node: Expr) -> Expr:
            if node.kind == "input":
                return (product, *operands)[node.value].to(node.dtype)
            unrounded = node.kind == "cast" and node.args[0].args == (product,)
            if unrounded and node.args[0].kind == "cast" and node.dtype is product.dtype:
                return product
            return node

        return s.rewrite([self.result], bind)[0]


def with_epilogue(product: Node, group: Group, stored: Buffer | None) -> Node | None:
    """One `fused_matmul` for a product and the group that alone reads it."""
    (whole,), place = product.outputs, group.place
    shape, dtype = whole.meta.shape, whole.meta.dtype
    loads = [load for load in group.loads if load.buffer is whole.buffer]
    if (
        not get_backend(place).kernels(OPS["fused_matmul"])
        or len(loads) > 1
        or not (dtype.is_float and group.stores[stored].dtype is dtype is product.ctx.dtype)
        or loads[0].value(group.shape, place).meta.shape != group.shape
        or not shows_all(loads[0].value(group.shape, place), whole)
        or all(member.node.name == "copy" for member in group.members)
        or any(_rounds(member.node) for member in group.members)
    ):
        return None
    tile = Access(whole.buffer, dtype, canonical(shape, whole.meta.strides), 0)
    moved = group.moved(loads[0], shape, tile)
    if moved is None:
        return None
    (result,), operands = combined(moved.members, shape, [moved.stores[stored]])
    tensors = [x for x in operands if type(x) is Access and x != tile]
    if any(type(x) is Drawn for x in operands) or any(
        x.kind in ("index", "position") for x in s.walk([result])
    ):
        return None

    def renumber(node: Expr) -> Expr:
        if node.kind == "number":
            return s.const(operands[node.value]).to(node.dtype)
        if node.kind == "input":
            return Expr("input", node.dtype, (), [tile, *tensors].index(operands[node.value]))
        return node

    values = [access.value(shape, place) for access in tensors]
    output = moved.stores[stored].value(shape, place)
    body = Epilogue(s.rewrite([result], renumber)[0])
    ctx = _context(product.ctx, tuple(value.meta for value in values), output.meta, body)
    return Node(ctx, (*product.inputs, *values), (output,))


def _rounds(node: Node) -> bool:
    """Whether the user asked for a cast to a narrow float, which must not be skipped."""
    dtype = node.outputs[0].meta.dtype
    return (
        node.name == "copy"
        and dtype.is_float
        and dtype.itemsize < node.ctx.inputs[0].dtype.itemsize
    )


@lru_cache(maxsize=1024)
def _context(product: KernelContext, operands: Any, output: Any, body: Epilogue) -> KernelContext:
    return product.replace(
        op=OPS["fused_matmul"],
        inputs=(*product.inputs, *operands),
        ranges=(*product.ranges, range(3, 3 + len(operands))),
        attrs={"body": body},
        outputs=(output,),
    )
