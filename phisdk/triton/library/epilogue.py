"""The body of a `fused_matmul` as the function that the written product kernels end with."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from phisdk.codegen.render.triton import is_supported, render_triton_function
from phisdk.core.dtype import DataType
from phisdk.dispatch.context import KernelContext
from phisdk.ir.expansions import expand
from phisdk.ir.expr import COMPARISONS, REDUCTIONS, Expr, walk
from phisdk.ir.tiles import Tile
from phisdk.triton.library.binding import spec
from phisdk_kernels import Epilogue, jit_source

_ANY_DTYPE = ("element", "const", "cast", "where", *COMPARISONS)
_LOGICAL = ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not")
# A plain Triton operator has another meaning than these.
_ROUNDING = ("trunc_divide", "floor_divide", "remainder")


def _expression(ctx: KernelContext) -> Expr:
    tiles = [Tile("tile", DataType.float32, (1,))]
    tiles += [Tile(f"values[{i}]", x.dtype, (1,)) for i, x in enumerate(ctx.input("operands"))]
    made = ctx.attrs["body"](*(tile.value for tile in tiles))
    return expand([made.to(DataType.float32)], is_supported)[0]


def _is_plain(node: Expr) -> bool:
    """Integer arithmetic can fail, and a product kernel has no way to report it."""
    if node.dtype.is_complex or node.kind in (*_ROUNDING, *REDUCTIONS):
        return False
    return node.kind in (*_ANY_DTYPE, *_LOGICAL) or (node.dtype.is_float and is_supported(node))


def is_printable(ctx: KernelContext) -> bool:
    return all(map(_is_plain, walk([_expression(ctx)])))


@lru_cache(maxsize=1024)
def _function(expression: Expr) -> Any:
    return jit_source(
        render_triton_function("epilogue", ["tile", "values"], expression), "epilogue"
    )


def epilogue_of(ctx: KernelContext) -> Epilogue:
    return Epilogue(_function(_expression(ctx)), tuple(map(spec, ctx.input("operands"))))
