"""Rewrites after which C's and Triton's plain operators have PyTorch's meaning and never trap."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from phisdk.core.dtype import DataType
from phisdk.ops import scalar as s
from phisdk.ops.scalar import Expr

_LOGICAL = {
    "add": "bitwise_or", "maximum": "bitwise_or", "mul": "bitwise_and", "minimum": "bitwise_and",
    "sum": "amax", "prod": "amin",
}  # fmt: skip


def make_safe(
    roots: Iterable[Expr], supported: Callable[[Expr], bool]
) -> tuple[tuple[Expr, ...], list[Expr]]:
    """`roots` in `supported` intrinsics, and the conditions under which they divide by zero."""
    zero_divisors: list[Expr] = []

    def change(node: Expr) -> Expr:
        if node.dtype is DataType.bool and node.kind in _LOGICAL:
            return Expr(_LOGICAL[node.kind], node.dtype, node.args)
        if node.kind == "trunc_divide" and node.dtype.is_float:
            return s.trunc(node.args[0] / node.args[1])
        if node.kind in ("trunc_divide", "fmod") and node.dtype.is_integer:
            zero_divisors.append(node.args[1].eq(0))
            return _divided(node, *node.args)
        if node.kind in ("bitwise_left_shift", "bitwise_right_shift"):
            return _shifted(node, *node.args)
        return node

    def is_kept(node: Expr) -> bool:
        return node.kind not in ("floor_divide", "remainder") and supported(node)

    safe = s.rewrite(s.expand(roots, is_kept), change)
    return s.expand(safe, is_kept), list(dict.fromkeys(zero_divisors))


def _divided(node: Expr, x: Expr, y: Expr) -> Expr:
    """Processors trap on a zero divisor, and on the lowest integer over -1."""
    if node.dtype is DataType.uint8:
        return node.with_args((x, s.where(y.eq(0), 1, y)))
    plain = node.with_args((x, s.where(y.eq(0) | y.eq(-1), 1, y)))
    return plain if node.kind == "fmod" else s.where(y.eq(-1), -x, plain)


def _shifted(node: Expr, x: Expr, by: Expr) -> Expr:
    """Shifting by the width or more, or by a negative count, shifts every bit out."""
    inside = (by >= 0) & (by < 8 * node.dtype.itemsize)
    emptied = -(x < 0).to(x.dtype) if node.kind == "bitwise_right_shift" else 0
    return s.where(inside, node.with_args((x, s.where(inside, by, 0))), emptied)
