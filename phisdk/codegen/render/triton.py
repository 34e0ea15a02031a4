"""A generated kernel as the source of a Triton function, whose tiles all have one rank."""

from __future__ import annotations

import math
from typing import Any

from phisdk.codegen.linearize import linearize
from phisdk.codegen.render.writer import Writer
from phisdk.core.dtype import DataType
from phisdk.core.errors import NoKernelError
from phisdk.core.shapes import Shape
from phisdk.ir import statements as ir
from phisdk.ir.expr import REDUCTIONS, Expr
from phisdk.ir.tiles import TRUE, Tile, axes_of, shape_of

HEADER = "from phisdk.triton.intrinsics import *\n"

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
_SCANS = {
    "sum": "running_sum",
    "amax": "running_sum",
    "prod": "running_prod",
    "amin": "running_prod",
}


def is_supported(node: Expr) -> bool:
    """Negation is not: Triton subtracts from zero, which loses the sign of a zero."""
    return node.kind in REDUCTIONS or node.kind in _TEMPLATES.get(node.dtype, _ANY_DTYPE)


def render_triton(kernel: ir.Kernel) -> str:
    shapes = [getattr(statement, "shape", ()) for statement in ir.walk_statements(kernel.body)]
    writer = TritonWriter(max(map(len, shapes)))
    writer.block(linearize(kernel.body))
    parameters = ", ".join([x.name for x in kernel.buffers] + [x.name for x in kernel.scalars])
    opening = f"    {ir.PROGRAM_IDS[0].name} = tl.program_id(0)"
    return "\n".join(
        [HEADER, "@triton.jit", f"def {kernel.name}({parameters}):", opening, *writer.lines]
    )


def render_triton_function(name: str, parameters: list[str], result: Expr) -> str:
    """A function for kernels to call. `result` reads tiles that are named after the parameters."""
    writer, returned = TritonWriter(1), Tile("result", result.dtype)
    writer.block(linearize([ir.Assign(returned, result)]))
    head = f"def {name}({', '.join(parameters)}):"
    return "\n".join([HEADER, "@triton.jit", head, *writer.lines, f"    return {returned.name}"])


def _type(dtype: DataType) -> str:
    return "tl.int1" if dtype is DataType.bool else f"tl.{dtype.name}"


def _literal(value: Any, dtype: DataType) -> str:
    if not dtype.is_float:
        return f"tl.full((), {int(value)}, {_type(dtype)})"
    if value == 0 and math.copysign(1, value) < 0:  # tl.full would drop the sign
        width = 8 * dtype.itemsize
        return f"tl.full((), {-(2 ** (width - 1))}, tl.int{width}).to({_type(dtype)}, bitcast=True)"
    text = repr(float(value)) if math.isfinite(value) else f'float("{float(value)}")'
    return f"tl.full((), {text}, {_type(dtype)})"


def _cast(text: str, source: DataType, target: DataType) -> str:
    """By the same intermediate types as PyTorch, so that rounding and wrapping agree."""
    route = [source]
    if source.compute is not source or target.compute is not target:
        route.append(DataType.float32)
    if source.is_float and target.is_integer and target.itemsize < 4:
        route.append(DataType.int64)
    for dtype in list(dict.fromkeys([*route, target]))[1:]:
        text = f"({text} != 0)" if dtype is DataType.bool else f"{text}.to({_type(dtype)})"
    return text


class TritonWriter(Writer):
    def __init__(self, rank: int) -> None:
        super().__init__("    ")
        self.rank = rank

    def let(self, name: str, node: Expr) -> str:
        return f"{name} = {self.spell(node)}"

    def spell(self, node: Expr) -> str:
        match node.kind:
            case "const":
                return _literal(node.value, node.dtype)
            case "axis":
                index = (":" if i == node.value.position else "None" for i in range(self.rank))
                return f"tl.arange(0, {node.value.size})" + f"[{', '.join(index)}]" * (
                    self.rank > 1
                )
            case "element":
                return node.value.name
            case "load":
                *_, mask, other = node.args
                masking = f", {self.text(mask)}, {self.text(other)}" * (mask is not TRUE)
                shape = shape_of(axes, self.rank) if (axes := axes_of(node)) else ()
                return f"tl.load({self.pointers(node, shape)}{masking})"
        args = list(map(self.text, node.args))
        match node.kind:
            case "cast":
                return _cast(args[0], node.args[0].dtype, node.dtype)
            case "bitcast":
                return f"{args[0]}.to({_type(node.dtype)}, bitcast=True)"
            case "pow" if node.dtype.is_float and _is_scalar(node.args[1]):
                return "pow_by_number({}, {})".format(*args)
        return _TEMPLATES.get(node.dtype, _ANY_DTYPE)[node.kind].format(*args)

    def pointers(self, access: Expr, shape: Shape) -> str:
        pointers = f"{access.args[0].value} + {self.text(access.args[1])}"
        return f"tl.broadcast_to({pointers}, {shape})" if shape else pointers

    def padded(self, statement: ir.Reduce | ir.Scan) -> str:
        value, identity = map(self.text, (*statement.values, *statement.combiner.identities))
        if statement.mask is not TRUE:
            value = f"tl.where({self.text(statement.mask)}, {value}, {identity})"
        return f"tl.broadcast_to({value}, {statement.shape}), {statement.axis}"

    def stored(self, access: Expr, shape: Shape) -> str:
        *_, mask, value = access.args
        masking = f", {self.text(mask)}" * (mask is not TRUE)
        return f"{self.pointers(access, shape)}, {self.text(value)}{masking}"

    def statement(self, statement: ir.Statement) -> None:
        text = self.text
        match statement:
            case ir.Assign(Tile(name, _, shape), value):
                self.write(
                    f"{name} = "
                    + (f"tl.broadcast_to({text(value)}, {shape})" if shape else text(value))
                )
            case ir.Store(shape, stores):
                self.write(*(f"tl.store({self.stored(store, shape)})" for store in stores))
            case ir.Atomic(shape, "add", access):
                self.write(f'tl.atomic_add({self.stored(access, shape)}, sem="relaxed")')
            case ir.Reduce((result,), combiner=combiner):
                self.write(f"{result.name} = reduce_{combiner.name}({self.padded(statement)})")
            case ir.Scan((result,), combiner=combiner):
                self.write(f"{result.name} = {_SCANS[combiner.name]}({self.padded(statement)})")
            case ir.For(Tile(name), start, stop, step, body):
                stride = step.value if step.kind == "const" else text(step)
                self.write(f"for {name} in range({text(start)}, {text(stop)}, {stride}):")
                self.block(body)
            case ir.If(condition, then, []):
                self.write(f"if {text(condition)}:")
                self.block(then)
            case ir.Barrier():
                self.write("tl.debug_barrier()")
            case _:
                raise NoKernelError(f"cannot write this {type(statement).__name__} in Triton")


def _is_scalar(node: Expr) -> bool:
    return node.kind == "const" or (node.kind == "element" and not node.args)
