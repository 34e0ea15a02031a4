"""Rewrites after which C's and Triton's plain operators have PyTorch's meaning and never trap."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from phisdk.core.dtype import DataType
from phisdk.core.errors import DivisionByZeroError, PhiError
from phisdk.ops import scalar as s
from phisdk.ops.scalar import Expr

_LOGICAL = {
    "add": "bitwise_or", "maximum": "bitwise_or", "mul": "bitwise_and", "minimum": "bitwise_and",
    "sum": "amax", "prod": "amin",
}  # fmt: skip


def make_safe(
    roots: Iterable[Expr], supported: Callable[[Expr], bool]
) -> tuple[tuple[Expr, ...], dict[Expr, tuple[type[PhiError], str]]]:
    """`roots` in `supported` intrinsics, and the error for each condition under which they fail."""
    failures: dict[Expr, tuple[type[PhiError], str]] = {}

    def change(node: Expr) -> Expr:
        if node.kind == "checked":
            failures.setdefault(~node.args[1], node.value)
            return node.args[0]
        if node.dtype is DataType.bool and node.kind in _LOGICAL:
            return Expr(_LOGICAL[node.kind], node.dtype, node.args)
        if node.kind == "trunc_divide" and node.dtype.is_float:
            return s.trunc(node.args[0] / node.args[1])
        if node.kind in ("trunc_divide", "fmod") and node.dtype.is_integer:
            failures[node.args[1].eq(0)] = DivisionByZeroError, "integer division by zero"
            return divided(node)
        if node.kind in ("bitwise_left_shift", "bitwise_right_shift"):
            return shifted(node)
        return node

    def is_kept(node: Expr) -> bool:
        return node.kind not in ("floor_divide", "remainder") and supported(node)

    safe = s.rewrite(s.expand(roots, is_kept), change)
    conditions = s.expand(failures, is_kept)
    return s.expand(safe, is_kept), dict(zip(conditions, failures.values(), strict=True))


def divided(node: Expr) -> Expr:
    """Processors trap on a zero divisor, and on the lowest integer over -1."""
    x, y = node.args
    if node.dtype is DataType.uint8:
        return node.with_args((x, s.where(y.eq(0), 1, y)))
    plain = node.with_args((x, s.where(y.eq(0) | y.eq(-1), 1, y)))
    return plain if node.kind == "fmod" else s.where(y.eq(-1), -x, plain)


def shifted(node: Expr) -> Expr:
    """Shifting by the width or more, or by a negative count, shifts every bit out."""
    x, by = node.args
    inside = (by >= 0) & (by < 8 * node.dtype.itemsize)
    emptied = -(x < 0).to(x.dtype) if node.kind == "bitwise_right_shift" else 0
    return s.where(inside, node.with_args((x, s.where(inside, by, 0))), emptied)
