"""Constants, arithmetic, comparisons and casts. MLIR's integers have no sign; its operations do."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

import numpy as np

from phisdk.codegen.safety import divided, shifted
from phisdk.core.dtype import DataType
from phisdk.ir import functions as s
from phisdk.ir import unsigned
from phisdk.ir.expr import Expr, call, where
from phisdk.ir.simplify import simplified
from phisdk.ir.statements import GRID_SIZES, PROGRAM_IDS
from phisdk.ir.tiles import bitcast, coordinates, flat_index, literal, select
from phisdk.triton.ttir.floats import is_float8, narrowed, widened
from phisdk.triton.ttir.parser import Operation, Type
from phisdk.triton.ttir.translator import NO_OFFSET, RULES, Translator, Unsupported, Value, rule

_BOOL = DataType.bool


def _number(text: str, kind: Type) -> Expr:
    dtype = kind.dtype
    if text in ("true", "false"):
        return literal(text == "true", dtype)
    if not (dtype.is_float or is_float8(kind)):
        return literal(int(text, 0), dtype)
    if not text.startswith("0x"):
        number = literal(float(text), DataType.float32 if is_float8(kind) else dtype)
        return narrowed(number, kind)
    if is_float8(kind):
        return literal(int(text, 16), dtype)
    return literal(np.array(int(text, 16), f"u{dtype.itemsize}").view(dtype.numpy).item(), dtype)


@rule("arith.constant")
def _constant(_: Translator, operation: Operation) -> Value:
    text = re.sub(r"^\s*\{.*?\}", "", operation.text).partition(" : ")[0].strip()
    kind = Type((), "i1") if text in ("true", "false") else operation.type
    if operation.strings and "$" in text:
        raise Unsupported("a constant tensor of so many different values is not supported")
    first, *others = re.findall(r"[\w.+-]+", text.removeprefix("dense"))
    value, position = _number(first, kind), flat_index(coordinates(kind.shape), kind.shape)
    for index, other in enumerate(others, 1):
        value = select(position.eq(index), _number(other, kind), value)
    return Value(kind, simplified(value))


@rule("ub.poison")
def _poison(_: Translator, operation: Operation) -> Value:
    kind = operation.type
    return Value(kind, NO_OFFSET if kind.is_pointer else literal(0, kind.dtype))


@rule("tt.get_program_id", "tt.get_num_programs")
def _grid(_: Translator, operation: Operation) -> Value:
    scalars = PROGRAM_IDS if operation.name == "tt.get_program_id" else GRID_SIZES
    return Value(operation.type, scalars["xyz".index(operation.keyword)].value)


@rule("tt.make_range")
def _range(_: Translator, operation: Operation) -> Value:
    (coordinate,) = coordinates(operation.type.shape)
    return Value(operation.type, simplified(coordinate + int(operation.attribute("start"))))


@rule("llvm.intr.assume")
def _assume(*_: object) -> None:
    """A hint for GPUs."""


# Integers


def _signed_division(kind: str, x: Expr, y: Expr) -> Expr:
    """Masked positions divide too, so no divisor may trap."""
    return divided(call(kind, x, y))


def _unsigned_division(kind: str, x: Expr, y: Expr) -> Expr:
    return Expr(kind, x.dtype, (x, where(y.eq(0), 1, y)))


def _rounded_division(step: int, x: Expr, y: Expr) -> Expr:
    """Rounds up for a `step` of 1, and down for -1."""
    is_inexact = _signed_division("fmod", x, y).ne(0)
    was_cut = is_inexact & ((x ^ y) >= 0 if step > 0 else (x ^ y) < 0)
    return _signed_division("trunc_divide", x, y) + was_cut.to(x.dtype) * step


_SIGNED: dict[str, Callable[..., Expr]] = {
    "arith.addi": partial(call, "add"),
    "arith.subi": partial(call, "sub"),
    "arith.muli": partial(call, "mul"),
    "arith.divsi": partial(_signed_division, "trunc_divide"),
    "arith.remsi": partial(_signed_division, "fmod"),
    "arith.ceildivsi": partial(_rounded_division, 1),
    "arith.floordivsi": partial(_rounded_division, -1),
    "arith.shli": lambda x, y: shifted(x << y),
    "arith.shrsi": lambda x, y: shifted(x >> y),
    "arith.maxsi": s.maximum,
    "arith.minsi": s.minimum,
    "math.absi": abs,
}
_UNSIGNED: dict[str, Callable[..., Expr]] = {
    "arith.divui": partial(_unsigned_division, "unsigned_divide"),
    "arith.remui": partial(_unsigned_division, "unsigned_remainder"),
    "arith.shrui": lambda x, y: shifted(unsigned.unsigned_right_shift(x, y)),
    "arith.maxui": unsigned.unsigned_maximum,
    "arith.minui": unsigned.unsigned_minimum,
    "tt.mulhiui": unsigned.high_product,
}
_BITWISE = {"arith.andi": "bitwise_and", "arith.ori": "bitwise_or", "arith.xori": "bitwise_xor"}


def _extended(x: Expr, dtype: DataType, is_signed: bool) -> Expr:
    if not is_signed:
        return unsigned.zero_extended(x, dtype)
    return 0 - x.to(dtype) if x.dtype is _BOOL else x.to(dtype)


def _truncated(x: Expr, dtype: DataType) -> Expr:
    return (x & 1).ne(0) if dtype is _BOOL else x.to(dtype)


@rule(*_SIGNED, *_UNSIGNED)
def _on_integers(_: Translator, operation: Operation, *operands: Value) -> Value:
    is_signed, dtype = operation.name in _SIGNED, operands[0].type.dtype
    args = [
        _extended(x.expr, DataType.int8, is_signed) if dtype is _BOOL else x.expr for x in operands
    ]
    result = (_SIGNED if is_signed else _UNSIGNED)[operation.name](*args)
    return operands[0].holding(_truncated(result, dtype))


@rule(*_BITWISE)
def _bitwise(_: Translator, operation: Operation, x: Value, y: Value) -> Value:
    return x.holding(call(_BITWISE[operation.name], x.expr, y.expr))


def _compared(predicate: str, x: Expr, y: Expr) -> Expr:
    if predicate in ("gt", "ge"):
        return call(f"l{predicate[1]}", y, x)
    return call(predicate, x, y)


@rule("arith.cmpi")
def _compare_integers(_: Translator, operation: Operation, x: Value, y: Value) -> Value:
    predicate, args = operation.keyword, [x.expr, y.expr]
    if predicate.startswith("u"):
        args = list(map(unsigned.in_unsigned_order, args))
    elif predicate.startswith("s") and x.type.dtype is _BOOL:
        args.reverse()  # With a sign, true is -1.
    return Value(Type(x.shape, "i1"), _compared(predicate[-2:], *args))


# Floats


def _clamped(propagates_nan: bool, x: Expr, low: Expr, high: Expr) -> Expr:
    if propagates_nan:
        return s.minimum(s.maximum(x, low), high)
    return call("minnum", call("maxnum", x, low), high)


_INTRINSICS = {
    "arith.addf": "add", "arith.subf": "sub", "arith.mulf": "mul", "arith.divf": "div",
    "arith.remf": "fmod", "arith.negf": "neg", "arith.maximumf": "maximum",
    "arith.minimumf": "minimum", "arith.maxnumf": "maxnum", "arith.minnumf": "minnum",
    "math.absf": "abs", "tt.precise_sqrt": "sqrt", "tt.precise_divf": "div",
}  # fmt: skip
_MATH = "ceil cos erf exp exp2 floor fma log log2 rsqrt sin sqrt tanh trunc"
_INTRINSICS |= {f"math.{name}": name for name in _MATH.split()}


@rule(*_INTRINSICS, "tt.clampf")
def _on_floats(_: Translator, operation: Operation, *operands: Value) -> Value:
    first, args = operands[0], [widened(x.expr, x.type) for x in operands]
    if operation.name == "math.absf" and is_float8(first.type):
        return first.holding(first.expr & 0x7F)
    if operation.name == "tt.clampf":
        result = _clamped(operation.attribute("propagateNan") == "all", *args)
    else:
        result = call(_INTRINSICS[operation.name], *args)
    return first.holding(narrowed(result, first.type))


@rule("arith.cmpf")
def _compare_floats(_: Translator, operation: Operation, *operands: Value) -> Value:
    x, y = (widened(value.expr, value.type) for value in operands)
    predicate, is_unordered = operation.keyword, s.isnan(x) | s.isnan(y)
    match predicate:
        case "true" | "false":
            result = literal(predicate == "true", _BOOL)
        case "uno" | "ord":
            result = is_unordered if predicate == "uno" else ~is_unordered
        case "une":
            result = x.ne(y)
        case "one":
            result = (x < y) | (y < x)
        case _:
            result = _compared(predicate[1:], x, y)
            result = result | is_unordered if predicate.startswith("u") else result
    return Value(Type(operands[0].shape, "i1"), result)


@rule("arith.select")
def _select(_: Translator, __: Operation, condition: Value, chosen: Value, other: Value) -> Value:
    return selected(condition.expr, chosen, other)


def selected(condition: Expr, chosen: Value, other: Value) -> Value:
    base = chosen.base if chosen.base is other.base else select(condition, chosen.base, other.base)
    return Value(chosen.type, select(condition, chosen.expr, other.expr), base)


# Casts


def _from_integer(is_signed: bool, x: Value, kind: Type) -> Expr:
    wide = DataType.float32 if is_float8(kind) else kind.dtype.compute
    if x.type.dtype is _BOOL:
        return narrowed(_extended(x.expr, DataType.int8, is_signed).to(wide), kind)
    return narrowed(x.expr.to(wide) if is_signed else Expr("from_unsigned", wide, (x.expr,)), kind)


def _to_integer(is_signed: bool, x: Value, kind: Type) -> Expr:
    number = widened(x.expr, x.type)
    if is_signed or kind.dtype.itemsize < 4:
        return number.to(kind.dtype)
    return Expr("to_unsigned", kind.dtype, (number,))


_CASTS: dict[str, Callable[[Value, Type], Expr]] = {
    "arith.extsi": lambda x, kind: _extended(x.expr, kind.dtype, True),
    "arith.extui": lambda x, kind: _extended(x.expr, kind.dtype, False),
    "arith.trunci": lambda x, kind: _truncated(x.expr, kind.dtype),
    "arith.index_cast": lambda x, kind: x.expr.to(kind.dtype),
    "arith.sitofp": partial(_from_integer, True),
    "arith.uitofp": partial(_from_integer, False),
    "arith.fptosi": partial(_to_integer, True),
    "arith.fptoui": partial(_to_integer, False),
    "arith.bitcast": lambda x, kind: bitcast(x.expr, kind.dtype),
}


@rule(*_CASTS)
def _cast(_: Translator, operation: Operation, x: Value) -> Value:
    return Value(operation.type, _CASTS[operation.name](x, operation.type))


@rule("arith.extf", "arith.truncf", "tt.fp_to_fp")
def _convert_float(_: Translator, operation: Operation, x: Value) -> Value:
    towards_zero = operation.attribute("rounding") == "rtz"
    return Value(operation.type, narrowed(widened(x.expr, x.type), operation.type, towards_zero))


@rule("tt.bitcast")
def _bitcast(translator: Translator, operation: Operation, x: Value) -> Value:
    kind = operation.type
    if not kind.is_pointer:
        return Value(kind, bitcast(x.expr, kind.dtype))
    if kind.dtype.itemsize == x.type.dtype.itemsize:
        return x._replace(type=kind)
    return Value(kind, NO_OFFSET, simplified(RULES["tt.ptr_to_int"](translator, operation, x).expr))
