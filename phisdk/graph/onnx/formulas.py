"""Any op that is a formula, as ONNX nodes."""

from __future__ import annotations

import math
from collections.abc import Callable

from phisdk.core.dtype import DataType
from phisdk.core.errors import DivisionByZeroError
from phisdk.core.shapes import Shape
from phisdk.dispatch.kernel import DeclinedError
from phisdk.graph.onnx.builder import NUMBER, Builder, OnnxNode, constant, number
from phisdk.ops import scalar as s
from phisdk.ops.scalar import Expr, Formula

_SAME_NAME = """add sub mul div neg abs exp log sqrt sin cos tan asin acos atan sinh cosh tanh asinh
    acosh atanh erf floor ceil round"""
_OP_TYPES = {name: name.title() for name in _SAME_NAME.split()} | {
    "maximum": "Max",
    "minimum": "Min",
    "lt": "Less",
    "le": "LessOrEqual",
    "eq": "Equal",
    "bitwise_and": "BitwiseAnd",
    "bitwise_or": "BitwiseOr",
    "bitwise_xor": "BitwiseXor",
    "bitwise_not": "BitwiseNot",
}
_LOGICAL_OP_TYPES = {
    **dict.fromkeys(["add", "maximum", "bitwise_or"], "Or"),
    **dict.fromkeys(["mul", "minimum", "bitwise_and"], "And"),
    "bitwise_xor": "Xor",
    "bitwise_not": "Not",
}
_REDUCTIONS = {"sum": "ReduceSum", "prod": "ReduceProd", "amax": "ReduceMax", "amin": "ReduceMin"}
_LOGICAL_REDUCTIONS = {"sum": "amax", "prod": "amin"}
_LARGEST_SHIFT = 62
"""The largest power of two in int64."""


class FormulaTranslator:
    """`load` gives the node of an "input" or a "number" expression."""

    def __init__(self, graph: Builder, formula: Formula, load: Callable[[Expr], OnnxNode]) -> None:
        self._graph, self._formula, self._load = graph, formula, load
        self._nodes: dict[Expr, OnnxNode] = {}

    def output(self, position: int, shape: Shape) -> OnnxNode:
        formula = self._formula
        spanned = shape if shape == formula.shape else formula.row_shape
        made = self._graph.expand(self._node(formula.outputs[position]), spanned)
        return self._graph.reshape(made, shape)

    def _node(self, root: Expr) -> OnnxNode:
        for expr in () if root in self._nodes else s.walk([root]):
            if expr not in self._nodes:
                self._nodes[expr] = self._translate(expr, [self._nodes[arg] for arg in expr.args])
        return self._nodes[root]

    def _translate(self, expr: Expr, args: list[OnnxNode]) -> OnnxNode:
        graph, shape = self._graph, self._formula.shape
        match expr.kind:
            case "input" | "number":
                return self._load(expr)
            case "const":
                return number(expr.value, expr.dtype)
            case "size":
                return number(math.prod(shape[dim] for dim in expr.value), expr.dtype)
            case "index":
                spanned = tuple(size if dim in expr.value else 1 for dim, size in enumerate(shape))
                return graph.reshape(graph.positions(math.prod(spanned)), spanned)
            case "cast":
                return graph.cast(args[0], expr.dtype)
            case "checked":
                graph.check(args[1], *expr.value)
                return args[0]
            case "position" | "fetch":
                raise DeclinedError("ONNX reads at computed positions only through its own ops")
        try:
            return self._intrinsic(expr, args)
        except DeclinedError:
            if expr.kind not in s.EXPANSIONS:
                raise
        return self._node(s.EXPANSIONS[expr.kind](*expr.args))

    def _intrinsic(self, expr: Expr, args: list[OnnxNode]) -> OnnxNode:
        graph, kind, dtype = self._graph, expr.kind, args[-1].dtype
        if kind in _REDUCTIONS:
            return self._reduction(kind, args[0])
        if dtype is DataType.bool and kind in _LOGICAL_OP_TYPES:
            return graph.elementwise(_LOGICAL_OP_TYPES[kind], *args)
        if dtype is DataType.bool and kind in ("lt", "le"):
            args = [graph.cast(x, DataType.int32) for x in args]
        if kind == "where":
            return graph.where(*args)
        if kind in _OP_TYPES:
            return graph.elementwise(_OP_TYPES[kind], *args)
        match kind, dtype.is_float:
            case "pow", _ if args[1].op_type == NUMBER and args[1].content == 2:
                return graph.elementwise("Mul", args[0], args[0])
            case "pow", True:
                return graph.elementwise("Pow", *args)
            case "pow", False:
                return self._node(_integer_power(*expr.args))
            case "fmod", True:
                return graph.elementwise("Mod", *args, fmod=1)
            case "fmod", False:
                x, y = expr.args
                return self._node(x - s.trunc_divide(x, y) * y)
            case "trunc_divide", True:
                return self._node(s.trunc(expr.args[0] / expr.args[1]))
            case "trunc_divide", False:
                return self._integer_quotient(*expr.args)
            case "bitwise_left_shift" | "bitwise_right_shift", False:
                return self._shift(expr)
        raise DeclinedError(f"ONNX has no {kind} of {dtype}")

    def _reduction(self, kind: str, x: OnnxNode) -> OnnxNode:
        graph, axes = self._graph, self._formula.axes
        kind = _LOGICAL_REDUCTIONS.get(kind, kind) if x.dtype is DataType.bool else kind
        x = graph.expand(x, self._formula.shape)
        try:
            reduced = graph.reduce(_REDUCTIONS[kind], x, axes)
        except DeclinedError:
            if kind != "sum" or x.dtype.is_float:
                raise
            return self._integer_sum(x)
        if kind in ("amax", "amin") and x.dtype.is_float:
            return with_nan(graph, reduced, x, lambda y: graph.reduce("ReduceMax", y, axes))
        return reduced

    def _integer_sum(self, x: OnnxNode) -> OnnxNode:
        """The first of the running sums from the end, for a device whose ReduceSum rounds."""
        graph, total = self._graph, self._graph.cast(x, DataType.int64)
        for axis in self._formula.axes:
            sums = graph.node("CumSum", [total, number(axis, total.dtype)], total.shape, reverse=1)
            shape = (*total.shape[:axis], 1, *total.shape[axis + 1 :])
            total = graph.node("Gather", [sums, constant([0])], shape, axis=axis)
        return graph.cast(total, x.dtype)

    def _integer_quotient(self, x: Expr, y: Expr) -> OnnxNode:
        """A processor traps on a zero divisor, and on the lowest integer divided by -1."""
        graph, divisor = self._graph, self._node(y)
        if divisor.op_type == NUMBER and divisor.content > 0:
            return graph.elementwise("Div", self._node(x), divisor)
        graph.check(self._node(y.ne(0)), DivisionByZeroError, "integer division by zero")
        if x.dtype is not DataType.uint8:
            x, y = s.where(y.eq(-1), 0 - x, x), s.where(y.eq(-1), 1, y)
        return graph.elementwise("Div", self._node(x), self._node(s.where(y.eq(0), 1, y)))

    def _shift(self, expr: Expr) -> OnnxNode:
        """ONNX shifts only unsigned integers, so this multiplies or divides by a power of two."""
        graph = self._graph
        x, count = (arg.to(DataType.int64) for arg in expr.args)
        inside = (count >= 0) & (count < 8 * expr.dtype.itemsize)
        powers = constant([1 << bit for bit in range(_LARGEST_SHIFT + 1)])

        def power_of_two(bits: Expr) -> OnnxNode:
            index = self._node(s.where(inside, bits, 0))
            return graph.node("Gather", [powers, index], index.shape)

        if expr.kind == "bitwise_left_shift":
            kept = self._node(s.where(inside, s.where(count > _LARGEST_SHIFT, x + x, x), 0))
            shifted = graph.elementwise("Mul", kept, power_of_two(_at_most_largest(count)))
        else:
            # Complementing a negative number makes division round down.
            sign = s.where(x < 0, -1, 0)
            kept = self._node(s.where(inside & (count <= _LARGEST_SHIFT), x ^ sign, 0))
            quotient = graph.elementwise("Div", kept, power_of_two(_at_most_largest(count)))
            shifted = graph.elementwise("BitwiseXor", quotient, self._node(sign))
        return graph.cast(shifted, expr.dtype)


def _integer_power(x: Expr, y: Expr) -> Expr:
    """By repeated squaring, since ONNX lets an integer Pow round as a float does."""
    result, square = s.const(1).to(x.dtype), x
    for bit in range(int(y.dtype.limits[1]).bit_length()):
        result = s.where((y & (1 << bit)).ne(0), result * square, result)
        square = square * square
    return s.where((y < 0) & abs(x).ne(1), 0, result)


def _at_most_largest(count: Expr) -> Expr:
    return s.where(count > _LARGEST_SHIFT, _LARGEST_SHIFT, count)


def with_nan(
    graph: Builder, result: OnnxNode, x: OnnxNode, maximum: Callable[[OnnxNode], OnnxNode]
) -> OnnxNode:
    """`result`, and NaN wherever `maximum` meets a NaN of `x`. ONNX leaves that open."""
    found = maximum(graph.cast(graph.elementwise("IsNaN", x), x.dtype))
    is_nan = graph.cast(found, DataType.bool)
    return graph.where(is_nan, number(math.nan, x.dtype), result)
