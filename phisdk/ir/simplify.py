"""Constant folding and substitution. No rule here changes a floating-point result."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from phisdk.core.dtype import DataType
from phisdk.ir.expr import Expr, walk
from phisdk.ir.tiles import FALSE, TRUE, literal

_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg,
    "lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne,
    "bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor,
    "maximum": max, "minimum": min,
}  # fmt: skip
_RIGHT_IDENTITIES = {
    "add": 0, "sub": 0, "mul": 1, "trunc_divide": 1, "bitwise_or": 0, "bitwise_xor": 0,
    "bitwise_left_shift": 0, "bitwise_right_shift": 0,
}  # fmt: skip
_COMMUTATIVE = ("add", "mul", "bitwise_and", "bitwise_or", "bitwise_xor")


def substitute(roots: Iterable[Expr], replacements: Mapping[Expr, Expr]) -> tuple[Expr, ...]:
    """`roots` with all of `replacements` made at once, and folded."""
    roots = tuple(roots)
    done: dict[Expr, Expr] = {}
    for node in walk(roots):
        if node in replacements:
            done[node] = replacements[node]
        else:
            args = tuple([done[arg] for arg in node.args])
            done[node] = fold(node if args == node.args else node.with_args(args))
    return tuple(done[root] for root in roots)


def simplified(root: Expr) -> Expr:
    return substitute([root], {})[0]


def fold(node: Expr) -> Expr:
    """A simpler form of a node whose arguments are folded already."""
    if not node.args:
        return node
    first = node.args[0]
    match node.kind:
        case "where" if first.kind == "const" or node.args[1] is node.args[2]:
            return node.args[2 if first is FALSE else 1]
        case "load" if node.args[2] is FALSE:
            return node.args[3]
        case "cast":
            return _fold_cast(node, first)
        case "bitcast" if first.kind == "bitcast" and first.args[0].dtype is node.dtype:
            return first.args[0]
        case "bitwise_not" if first.kind == "const":
            return literal(
                first is FALSE if node.dtype is DataType.bool else ~first.value, node.dtype
            )
    if first.dtype.is_float or node.kind in ("element", "load", "store", "where"):
        return node
    if node.kind in _ON_INTEGERS and all(arg.kind == "const" for arg in node.args):
        return literal(_ON_INTEGERS[node.kind](*(arg.value for arg in node.args)), node.dtype)
    return _fold_identity(node, *node.args) if len(node.args) == 2 else node


def _fold_cast(node: Expr, x: Expr) -> Expr:
    if x.kind == "const" and not x.dtype.is_float:
        is_exact = not node.dtype.is_float or (abs(x.value) < 2**24 and node.dtype.itemsize >= 4)
        return literal(x.value, node.dtype) if is_exact else node
    if x.kind == "cast" and x.args[0].dtype is node.dtype:
        was_widened = x.dtype.kind is node.dtype.kind and x.dtype.itemsize > node.dtype.itemsize
        return x.args[0] if was_widened else node
    return node


def _fold_identity(node: Expr, x: Expr, y: Expr) -> Expr:
    if x.kind == "const" and node.kind in _COMMUTATIVE:
        x, y = y, x
    if y.kind != "const":
        return node
    if y.value == 0 and node.kind in ("mul", "bitwise_and"):
        return y
    if y is TRUE and node.kind in ("bitwise_and", "bitwise_or"):
        return x if node.kind == "bitwise_and" else TRUE
    if node.kind == "fmod" and y.value == 1:
        return literal(0, node.dtype)
    if node.kind == "lt" and x.kind == "axis" and x.value.size <= y.value:
        return TRUE
    return x if _RIGHT_IDENTITIES.get(node.kind) == y.value else node
