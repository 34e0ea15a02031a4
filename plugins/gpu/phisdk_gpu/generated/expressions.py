"""Scalar expressions as Triton source. Only this file's own words and numerals become text."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from phisdk.plugin import DataType, Expr, scalar

HEADER = "from phisdk_gpu.generated.intrinsics import *\n"

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "trunc_divide": "//", "fmod": "%",
    "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
    "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^",
    "bitwise_left_shift": "<<", "bitwise_right_shift": ">>",
}  # fmt: skip
_ANY_DTYPE = {
    **{kind: f"{{}} {symbol} {{}}" for kind, symbol in _OPERATORS.items()},
    **{kind: f"tl.{kind}({{}}, {{}})" for kind in ("maximum", "minimum")},
    "abs": "tl.abs({})",
    "bitwise_not": "~{}",
    "pow": "integer_pow({}, {})",
    "where": "tl.where({}, {}, {})",
}
_LIBRARY = (
    "acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "erf", "erfc", "exp",
    "exp2", "expm1", "floor", "lgamma", "log", "log10", "log1p", "log2", "rsqrt", "sin", "sinh",
    "tan", "tanh", "trunc",
)  # fmt: skip
_FLOAT64 = {
    **_ANY_DTYPE,
    **{kind: f"libdevice.{kind}({{}})" for kind in _LIBRARY},
    **{kind: f"libdevice.{kind}({{}}, {{}})" for kind in ("atan2", "fmod", "pow")},
    **{k: f"tl.{k}({{}}, {{}}, tl.PropagateNan.ALL)" for k in ("maximum", "minimum")},
    "div": "{} / {}",
    "round": "libdevice.rint({})",
    "sqrt": "tl.sqrt({})",
}
# Triton's plain float32 forms are approximate, which would put 49 / 7 on the wrong side of 7.
_FLOAT32 = {**_FLOAT64, "div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}
_TEMPLATES = {DataType.float32: _FLOAT32, DataType.float64: _FLOAT64}


def is_supported(node: Expr) -> bool:
    """Negation is not: Triton subtracts from zero, which loses the sign of a zero."""
    return node.kind in scalar.REDUCTIONS or node.kind in _TEMPLATES.get(node.dtype, _ANY_DTYPE)


def type_name(dtype: DataType) -> str:
    return "tl.int1" if dtype is DataType.bool else f"tl.{dtype.name}"


def literal(value: float, dtype: DataType, shape: str = "()") -> str:
    if not dtype.is_float:
        return f"tl.full({shape}, {int(value)}, {type_name(dtype)})"
    if value == 0 and math.copysign(1, value) < 0:  # tl.full would drop the sign
        width = 8 * dtype.itemsize
        bits = f"tl.full({shape}, {-(2 ** (width - 1))}, tl.int{width})"
        return f"{bits}.to({type_name(dtype)}, bitcast=True)"
    text = repr(float(value)) if math.isfinite(value) else f'float("{float(value)}")'
    return f"tl.full({shape}, {text}, {type_name(dtype)})"


def cast(text: str, source: DataType, target: DataType) -> str:
    """By the same intermediate types as PyTorch, so that rounding and wrapping agree."""
    route = [source]
    if source is not target:
        if source.compute is not source or target.compute is not target:
            route.append(DataType.float32)
        if source.is_float and target.is_integer and target.itemsize < 4:
            route.append(DataType.int64)
    for dtype in list(dict.fromkeys([*route, target]))[1:]:
        text = f"({text} != 0)" if dtype is DataType.bool else f"{text}.to({type_name(dtype)})"
    return text


def operation(kind: str, dtype: DataType, *arguments: str) -> str:
    return _TEMPLATES.get(dtype, _ANY_DTYPE)[kind].format(*arguments)


def carrier(given: DataType, wanted: DataType) -> DataType:
    """The type in which a Python number is passed: the host converts nothing but its width."""
    return wanted if given.is_float and wanted is DataType.float32 else given


class Block:
    """Lines of a function, and the names of the nodes that they have computed."""

    def __init__(self, special: Callable[[Block, Expr], str | None]) -> None:
        """`special` spells the nodes that are not plain arithmetic, and gives None for those."""
        self.special = special
        self.lines: list[str] = []
        self.names: dict[Expr, str] = {}
        self.indent = "    "
        self._count = 0

    def write(self, *lines: str) -> None:
        self.lines += [self.indent + line for line in lines]

    def let(self, text: str) -> str:
        self._count += 1
        self.write(f"t{self._count} = {text}")
        return f"t{self._count}"

    def missing(self, roots: Iterable[Expr]) -> list[Expr]:
        """The nodes that `roots` still need, each after its arguments."""
        order = scalar.walk(roots := list(roots))
        needed = set(roots)
        for node in reversed(order):
            if node in needed and node not in self.names:
                needed.update(node.args)
        return [node for node in order if node in needed and node not in self.names]

    def value(self, root: Expr) -> str:
        for node in self.missing([root]):
            self.names[node] = self.let(self.special(self, node) or self._spell(node))
        return self.names[root]

    def _spell(self, node: Expr) -> str:
        arguments = [self.names[argument] for argument in node.args]
        if node.kind == "const":
            return literal(node.value, node.dtype)
        if node.kind == "cast":
            return cast(arguments[0], node.args[0].dtype, node.dtype)
        if node.kind == "pow" and node.dtype.is_float and node.args[1].kind in ("number", "const"):
            return "pow_by_number({}, {})".format(*arguments)
        return operation(node.kind, node.dtype, *arguments)
