"""How an integer changes along an axis, which turns masks into loop bounds.

These analyses assume that 32-bit index arithmetic does not overflow within one tile.
"""

from __future__ import annotations

from typing import NamedTuple

from phisdk.core.dtype import DataType
from phisdk.ir.expr import Expr, walk
from phisdk.ir.simplify import simplified, substitute
from phisdk.ir.tiles import Axis, axes_of, literal, sources

_INT64 = DataType.int64
ZERO, ONE = literal(0, _INT64), literal(1, _INT64)


class Bound(NamedTuple):
    """A condition as `coordinate < limit`, or if it is not `upper` as `coordinate >= limit`."""

    upper: bool
    limit: Expr


def slope(root: Expr, axis: Axis) -> Expr | None:
    """What one step along `axis` adds to an integer, or None if that is not always the same."""
    if axis not in sources(root):
        return ZERO
    slopes: dict[Expr, Expr] = {}
    for node in walk([root]):
        found = _slope_of(node, slopes) if axis in sources(node) else ZERO
        if found is None:
            return None
        slopes[node] = found
    return simplified(slopes[root])


def _slope_of(node: Expr, slopes: dict[Expr, Expr]) -> Expr | None:
    if node.dtype not in (DataType.int32, _INT64):
        return None
    steps = [slopes[arg] for arg in node.args]
    match node.kind:
        case "axis":
            return ONE
        case "cast" if node.dtype is _INT64:
            return steps[0]
        case "add" | "sub" | "neg":
            return Expr(node.kind, _INT64, tuple(steps))
        case "mul" if steps[1] is ZERO:
            return steps[0] * node.args[1].to(_INT64)
        case "mul" if steps[0] is ZERO:
            return steps[1] * node.args[0].to(_INT64)
        case "bitwise_left_shift" if node.args[1].kind == "const":
            return steps[0] * (1 << node.args[1].value)
    return None


def at_start(root: Expr, axis: Axis) -> Expr:
    """An integer's value where the coordinate along `axis` is 0, in 64 bits."""
    return substitute([root.to(_INT64)], {axis.coordinate: literal(0, DataType.int32)})[0]


def bound(condition: Expr, axis: Axis) -> Bound | None:
    if condition.kind not in ("lt", "le"):
        return None
    low, high = condition.args
    rising, falling = slope(low, axis), slope(high, axis)
    if rising is None or falling is None:
        return None
    difference = simplified(rising - falling)
    if difference.kind != "const" or abs(difference.value) != 1:
        return None
    room = at_start(high, axis) - at_start(low, axis) + int(condition.kind == "le")
    return Bound(difference is ONE, simplified(room if difference is ONE else 1 - room))


def usual_case(offset: Expr, axis: Axis) -> tuple[list[Expr], dict[Expr, Expr]]:
    """The conditions under which an offset neither wraps around nor is clamped along `axis`.

    Kernels keep an edge tile in bounds with `i % n`, `minimum(i, n)` or `where(i < n, i, 0)`.
    Each of these is just `i` under the conditions, and the second result says so.
    """
    conditions: list[Expr] = []
    plain: dict[Expr, Expr] = {}
    for node in walk([offset]):
        if node.kind not in ("fmod", "minimum", "where") or axis not in sources(node):
            continue
        x, y = node.args[-2:]
        if slope(x, axis) is not ONE or axis in sources(y):
            continue
        if node.kind == "where":
            needed = [node.args[0]]
        else:
            needed = [x < y, x >= 0] if node.kind == "fmod" else [x <= y]
        if all(bound(condition, axis) for condition in needed):
            conditions += needed
            plain[node] = x
    return conditions, plain


def contiguous_axis(access: Expr) -> Axis | None:
    """The axis along which a load, a store or a tile's element moves to the next in memory."""
    if access.kind == "element":
        moving = [x for x, size in zip(access.args, access.value.shape, strict=True) if size > 1]
        offset = moving[-1] if moving else ZERO
    else:
        offset = access.args[1]
    for axis in reversed(axes_of(offset)):
        (usual,) = substitute([offset], usual_case(offset, axis)[1])
        if slope(usual, axis) is ONE:
            return axis
    return None


def reading_axis(root: Expr) -> Axis | None:
    """The axis along which everything two-dimensional that `root` reads is contiguous."""
    reads = [x for x in walk([root]) if x.kind in ("load", "element") and len(axes_of(x)) > 1]
    found = set(map(contiguous_axis, reads))
    return found.pop() if len(found) == 1 else None
