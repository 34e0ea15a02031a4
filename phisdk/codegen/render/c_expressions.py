"""Single nodes as C expressions, with PyTorch's meaning."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from phisdk.codegen.render.c_library import TYPES
from phisdk.codegen.render.c_syntax import CSyntax
from phisdk.core.dtype import DataType
from phisdk.core.errors import NoKernelError
from phisdk.ir.expr import Expr
from phisdk.ir.tiles import EXACT

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
    "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^", "bitwise_left_shift": "<<",
    "bitwise_right_shift": ">>",
}  # fmt: skip
_UNSIGNED = {"unsigned_right_shift": ">>", "unsigned_divide": "/", "unsigned_remainder": "%"}
_WRAPPING = frozenset({"add", "sub", "mul", "neg", "bitwise_left_shift"})
_SAME_NAME = frozenset({
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "ceil", "copysign", "cos",
    "cosh", "erf", "erfc", "exp", "exp2", "expm1", "floor", "fma", "fmod", "hypot", "lgamma", "log",
    "log10", "log1p", "log2", "logb", "nextafter", "pow", "sin", "sinh", "sqrt", "tan", "tanh",
    "tgamma", "trunc",
})  # fmt: skip
LIBRARY = {name: name for name in _SAME_NAME} | {"abs": "fabs", "round": "rint"}
LIBRARY |= {"round_away": "round", "nearest_remainder": "remainder"}
_FLOAT32_HELPERS = frozenset({"exp", "exp2", "log", "tanh", "erf", "pow"})


def literal(value: Any, dtype: DataType) -> str:
    if not dtype.is_float:
        # The lowest integer has no literal of its own.
        text = f"({int(value) + 1} - 1)" if value < 0 else str(int(value))
        return f"(i64){text}" if dtype is DataType.int64 else text
    if dtype is DataType.float32 and abs(value) > 3.4028235677973366e38:
        value = math.copysign(math.inf, value)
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


def _bitcast(x: str, source: DataType, target: DataType) -> str:
    if source.is_float and source.itemsize >= 4:
        x = f"phi_{TYPES[source]}_bits({x})"
    is_native_float = target.is_float and target.itemsize >= 4
    return f"phi_{TYPES[target]}({x})" if is_native_float else f"({TYPES[target]}){x}"


def _unsigned(x: str, dtype: DataType) -> str:
    return f"(u{8 * dtype.itemsize}){x}"


def intrinsic(node: Expr, args: Sequence[str], syntax: CSyntax) -> str:
    kind, dtype, given = node.kind, node.dtype, node.args[0].dtype
    x, y = args[0], args[-1]
    if dtype.is_integer and kind in _WRAPPING and node.value != EXACT:
        # Signed overflow is undefined in C, and wraps in PyTorch.
        x = f"({'u64' if dtype is DataType.int64 else 'u32'}){x}"
    if kind in _OPERATORS:
        return f"{x} {_OPERATORS[kind]} {y}"
    if kind in _UNSIGNED:
        return f"{_unsigned(x, dtype)} {_UNSIGNED[kind]} {_unsigned(y, dtype)}"
    match kind:
        case "cast":
            return cast(x, given, dtype)
        case "bitcast":
            return _bitcast(x, given, dtype)
        case "from_unsigned":
            return f"({TYPES[dtype]}){_unsigned(x, given)}"
        case "to_unsigned":
            return _unsigned(x, dtype)
        case "where":
            return f"{x} ? {args[1]} : {y}"
        case "neg":
            return f"-{x}"
        case "bitwise_not":
            return f"!{x}" if dtype is DataType.bool else f"~{x}"
        case "maximum" | "minimum" | "maxnum" | "minnum":
            wins = f"{x} {'>' if kind.startswith('max') else '<'} {y}"
            nan = y if kind.endswith("num") else x
            return f"({wins}){f' | ({nan} != {nan})' * dtype.is_float} ? {x} : {y}"
        case "abs" if not dtype.is_float:
            return f"{x} < 0 ? -{_unsigned(x, dtype)} : {_unsigned(x, dtype)}"
        case "floor" | "ceil" | "trunc" | "round" if not dtype.is_float:
            return x
        case "pow" if not dtype.is_float:
            return f"phi_power({x}, {y})"
        case "trunc_divide" | "fmod" if not dtype.is_float:
            return f"{x} {'%' if kind == 'fmod' else '/'} {y}"
    if kind not in LIBRARY:
        raise NoKernelError(f"the C generator has no intrinsic {kind!r}")
    name = LIBRARY[kind]
    if dtype is DataType.float32:
        name = f"phi_{kind}" if kind in _FLOAT32_HELPERS else name + syntax.float_suffix
    return f"{name}({', '.join(args)})"


def is_supported(node: Expr, syntax: CSyntax) -> bool:
    return node.kind != "rsqrt" and node.kind not in syntax.missing
