"""The decomposition of any formula: one op for each node."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from phisdk.core.errors import DTypeError
from phisdk.core.tensor import Tensor
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.op import OPS
from phisdk.ops.scalar import REDUCTIONS, Expr, Formula, expand, walk


def stepwise(ctx: KernelContext, *values: Any) -> tuple[Tensor, ...]:
    formula: Formula = ctx.formula
    # An op that is one intrinsic would otherwise decompose into itself.
    roots = expand(formula.outputs, lambda node: node.kind != ctx.op.name)
    nodes = walk(roots)
    readers = Counter([*roots, *(arg for node in nodes for arg in node.args)])
    made: dict[Expr, Tensor] = {}
    for node in nodes:
        made[node] = _run(ctx, node, [made[arg] for arg in node.args], values)
        readers.subtract(node.args)
        for arg in {arg for arg in node.args if not readers[arg]}:
            del made[arg]
    return tuple(
        made[root]
        .expand(meta.shape if meta.shape == formula.shape else formula.row_shape)
        .reshape(meta.shape)
        for root, meta in zip(roots, ctx.outputs, strict=True)
    )


def _run(ctx: KernelContext, node: Expr, args: list[Tensor], values: tuple[Any, ...]) -> Tensor:
    shape, copy = ctx.formula.shape, OPS["copy"].function
    match node.kind:
        case "input":
            return values[node.value]
        case "number":
            return copy(values[node.value], node.dtype, ctx.place)
        case "const":
            return copy(node.value, node.dtype, ctx.place)
        case "size":
            return copy(math.prod(shape[dim] for dim in node.value), node.dtype, ctx.place)
        case "index":
            sizes = [size if dim in node.value else 1 for dim, size in enumerate(shape)]
            return OPS["iota"].function(math.prod(sizes), ctx.place).reshape(sizes)
        case "cast":
            return copy(args[0], node.dtype)
        case "checked":
            # Reading the verdict keeps the check alive for as long as the value is.
            error, message = node.value
            passed = OPS["check"].function(args[1], error.__name__, message)
            return OPS["where"].function(passed, args[0], args[0])
        case kind if kind in REDUCTIONS:
            rows = args[0].expand(shape)
            if not ctx.formula.axes:
                return rows
            return OPS[kind].function(rows, ctx.formula.axes, True).astype(node.dtype)
        case kind if kind not in OPS:
            raise DTypeError(f"only a generated kernel can compute a {kind}")
    return OPS[node.kind].function(*args)
