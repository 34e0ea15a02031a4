"""A matrix product with elementwise work on its result, which compiled programs make."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from phisdk.core.dtype import DataType
from phisdk.core.shapes import broadcast_strides
from phisdk.core.tensor import Tensor
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.entry import op
from phisdk.dispatch.op import Result
from phisdk.dispatch.params import Input, Inputs
from phisdk.dispatch.samples import Sample
from phisdk.ops import scalar as s
from phisdk.ops._declare import FLOAT, require, require_body, require_kind
from phisdk.ops.fusion import fused
from phisdk.ops.products import matmul
from phisdk.ops.scalar import Expr


def _activated(product: Expr) -> Expr:
    return s.maximum(product, 0)


def _gated(product: Expr, gate: Expr, residual: Expr) -> Expr:
    return product * s.sigmoid(gate) + residual


@op(
    fixed={"operands": None},
    samples=[
        Sample((33, 67), (67, 35), (35,), [], _activated),
        Sample((1, 40), (40, 19), None, [(19,), (1, 19)], _gated),
        Sample((2, 4, 5), (2, 5, 6), (6,), [(4, 1), (2, 4, 6)], _gated),
    ],
)
def fused_matmul(
    a: Input, b: Input, bias: Input | None, operands: Inputs, body: Hashable
) -> Result:
    """`body(a @ b + bias, *operands)`, rounded once to the dtype of the product.

    `body` maps scalar expressions to one, without reductions or indices; the product arrives
    unrounded. The shapes are those that a `matmul` kernel sees, and `operands` broadcast.
    """
    out = matmul.op.declaration(a, b, bias)
    aligned = min(a.ndim, b.ndim) >= 2 and a.shape[:-2] == b.shape[:-2]
    require(aligned, f"expected matrices with equal batch dimensions, not {a} and {b}")
    require(not bias or bias.shape == b.shape[-1:], f"expected one bias a column, not {bias}")
    require_body(body, 1 + len(operands))
    for meta in operands:
        broadcast_strides(meta.shape, meta.strides, out.shape)
    _check_body(body, require_kind(out.dtype, FLOAT), operands)
    return Result(out.shape, out.dtype)


def _check_body(body: Any, dtype: DataType, operands: Inputs) -> None:
    terms = [
        Expr("input", dtype.compute, (), 0),
        *(s.load(i, x) for i, x in enumerate(operands, 1)),
    ]
    result = body(*terms)
    require(isinstance(result, Expr) and not result.weak, "the body must return one expression")
    kinds = {node.kind for node in s.walk([result])}
    require(kinds.isdisjoint({*s.REDUCTIONS, "index", "size"}), "the body must be elementwise")


@fused_matmul.op.decomposed
def _apart(ctx: KernelContext, a: Tensor, b: Tensor, bias: Any, *operands: Tensor) -> Tensor:
    wide = ctx.dtype.compute
    return fused(ctx.attrs["body"], matmul(a.astype(wide), b.astype(wide), bias), *operands)
