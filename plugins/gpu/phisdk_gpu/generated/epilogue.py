"""The body of a `fused_matmul` as the function that our product kernels end with."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from phisdk.plugin import DataType, Expr, KernelContext, scalar
from phisdk_gpu.binding import spec
from phisdk_gpu.generated.expressions import HEADER, Block, is_supported
from phisdk_kernels import Epilogue, jit_source

_ANY_DTYPE = ("input", "const", "cast", "where", *scalar.COMPARISONS)
_LOGICAL = ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not")
# A plain Triton operator has another meaning than these.
_ROUNDING = ("trunc_divide", "floor_divide", "remainder")
_PRODUCT = -1


def _expression(ctx: KernelContext) -> Expr:
    operands = (scalar.load(i, meta) for i, meta in enumerate(ctx.input("operands")))
    made = ctx.attrs["body"](Expr("input", DataType.float32, (), _PRODUCT), *operands)
    return scalar.expand([made.to(DataType.float32)], is_supported)[0]


def _is_plain(node: Expr) -> bool:
    """Integer arithmetic can fail, and a product kernel has no way to report it."""
    if node.dtype.is_complex or node.kind in (*_ROUNDING, *scalar.REDUCTIONS):
        return False
    return node.kind in (*_ANY_DTYPE, *_LOGICAL) or (node.dtype.is_float and is_supported(node))


def is_printable(ctx: KernelContext) -> bool:
    return all(map(_is_plain, scalar.walk([_expression(ctx)])))


def _input(block: Block, node: Expr) -> str | None:
    if node.kind != "input":
        return None
    return "tile" if node.value == _PRODUCT else f"values[{node.value}]"


@lru_cache(maxsize=1024)
def _function(expression: Expr) -> Any:
    block = Block(_input)
    block.write(f"return {block.value(expression)}")
    lines = [HEADER, "@triton.jit", "def epilogue(tile, values):", *block.lines]
    return jit_source("\n".join(lines), "epilogue")


def epilogue_of(ctx: KernelContext) -> Epilogue:
    return Epilogue(_function(_expression(ctx)), tuple(map(spec, ctx.input("operands"))))
