"""Single nodes as C expressions, with PyTorch's meaning."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from phisdk.codegen.c.dialect import CSyntax
from phisdk.codegen.c.library import TYPES
from phisdk.core.dtype import DataType
from phisdk.core.errors import NoKernelError
from phisdk.ops.scalar import Expr

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
    "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^", "bitwise_left_shift": "<<",
    "bitwise_right_shift": ">>",
}  # fmt: skip
_WRAPPING = frozenset({"add", "sub", "mul", "neg", "bitwise_left_shift"})
_SAME_NAME = frozenset({
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "ceil", "cos", "cosh", "erf",
    "erfc", "exp", "exp2", "expm1", "floor", "fmod", "lgamma", "log", "log10", "log1p", "log2",
    "pow", "sin", "sinh", "sqrt", "tan", "tanh", "trunc",
})  # fmt: skip
_LIBRARY = {name: name for name in _SAME_NAME} | {"abs": "fabs", "round": "rint"}
_FLOAT32_HELPERS = frozenset({"exp", "log", "tanh", "erf", "pow"})
_COMBINERS = {"sum": "add", "prod": "mul", "cumsum": "add", "cumprod": "mul"}


def literal(value: Any, dtype: DataType) -> str:
    if not dtype.is_float:
        # The lowest integer has no literal of its own.
        return f"({int(value) + 1} - 1)" if value < 0 else str(int(value))
    if not math.isfinite(value):
        bits = dtype.numpy.type(value).view(f"u{dtype.itemsize}")
        return f"phi_{TYPES[dtype]}({int(bits):#x})"
    return f"({float(value)!r}{'f' if dtype is DataType.float32 else ''})"


def cast(x: str, source: DataType, target: DataType) -> str:
    if source is target:
        return x
    if source is not source.compute:
        return cast(f"phi_from_{source}({x})", source.compute, target)
    if target is not target.compute:
        return f"phi_to_{target}({cast(x, source, target.compute)})"
    if target is DataType.bool:
        return f"({x} != 0)"
    # By way of a wider integer, -1.0 wraps to 255 as a uint8.
    through = "(i32)" if source.is_float and target.itemsize < 4 else ""
    return f"({TYPES[target]}){through}{x}"


def intrinsic(kind: str, dtype: DataType, args: Sequence[str], syntax: CSyntax) -> str:
    """`kind` of `args`, for a result of `dtype`."""
    x, y = args[0], args[-1]
    if dtype.is_integer and kind in _WRAPPING:
        # Signed overflow is undefined in C, and wraps in PyTorch.
        x = f"({'u64' if dtype is DataType.int64 else 'u32'}){x}"
    if kind in _OPERATORS:
        return f"{x} {_OPERATORS[kind]} {y}"
    match kind:
        case "where":
            return f"{x} ? {args[1]} : {y}"
        case "neg":
            return f"-{x}"
        case "bitwise_not":
            return f"!{x}" if dtype is DataType.bool else f"~{x}"
        case "maximum" | "minimum":
            wins = f"{x} {'>' if kind == 'maximum' else '<'} {y}"
            return f"({wins}) | ({x} != {x}) ? {x} : {y}"
        case "abs" if not dtype.is_float:
            return f"{x} < 0 ? {intrinsic('neg', dtype, args, syntax)} : {x}"
        case "floor" | "ceil" | "trunc" | "round" if not dtype.is_float:
            return x
        case "pow" if not dtype.is_float:
            return f"phi_power({x}, {y})"
        case "trunc_divide" | "fmod" if not dtype.is_float:
            return f"{x} {'%' if kind == 'fmod' else '/'} {y}"
    if kind not in _LIBRARY:
        raise NoKernelError(f"the C generator has no intrinsic {kind!r}")
    name = _LIBRARY[kind]
    if dtype is DataType.float32:
        name = f"phi_{kind}" if kind in _FLOAT32_HELPERS else name + syntax.float_suffix
    return f"{name}({', '.join(args)})"


def is_supported(node: Expr, syntax: CSyntax) -> bool:
    return node.kind != "rsqrt" and node.kind not in syntax.missing


def order_key(x: str, dtype: DataType, nan: int) -> str:
    """An integer that orders as the float `x` does; `nan` for NaN."""
    name = TYPES[dtype]
    return f"({x} != {x} ? {literal(nan, DataType.int64)} : phi_flip_{name}(phi_{name}_bits({x})))"


def key_dtype(dtype: DataType) -> DataType:
    return DataType(f"int{8 * dtype.itemsize}") if dtype.is_float else dtype


class Accumulator:
    """The running value of a reduction or scan.

    Float extremes are kept as integer keys, which compilers vectorise and in which NaN can win.
    """

    def __init__(self, node: Expr, syntax: CSyntax) -> None:
        self.node, self.syntax = node, syntax
        self.is_extreme = node.kind not in _COMBINERS
        self.dtype = key_dtype(node.dtype) if self.is_extreme else node.dtype
        self.is_keyed = self.dtype is not node.dtype
        self.type = TYPES[self.dtype]
        low, high = self.dtype.limits
        start = {"amax": low, "amin": high, "prod": 1, "cumprod": 1}.get(node.kind, 0)
        self.identity = literal(start, self.dtype)
        self._winner = high if node.kind == "amax" else low

    def entering(self, x: str) -> str:
        return order_key(x, self.node.dtype, self._winner) if self.is_keyed else x

    def leaving(self, total: str) -> str:
        name = TYPES[self.node.dtype]
        return f"phi_{name}(phi_flip_{name}({total}))" if self.is_keyed else total

    def update(self, total: str, item: str) -> str:
        if self.is_extreme:
            wins = ">" if self.node.kind == "amax" else "<"
            return f"{total} = {total} {wins} {item} ? {total} : {item};"
        combined = intrinsic(_COMBINERS[self.node.kind], self.dtype, (total, item), self.syntax)
        return f"{total} = {combined};"
