"""Turning masks into the bounds of loops, inside which accesses are plain and contiguous."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from phisdk.core.dtype import DataType
from phisdk.ir.affine import at_start, bound, slope, usual_case
from phisdk.ir.expr import Expr, rewrite, walk
from phisdk.ir.functions import maximum, minimum
from phisdk.ir.simplify import simplified, substitute
from phisdk.ir.tiles import ACCESSES, FALSE, TRUE, Axis, all_of, conjuncts, literal, select, sources

_INT32, _INT64 = DataType.int32, DataType.int64


class Span(NamedTuple):
    """Part of an axis, and what some expressions are known to equal there."""

    start: Expr
    stop: Expr
    known: dict[Expr, Expr]
    width: int = 0
    """If not zero, the span is either empty or this long."""

    @classmethod
    def whole(cls, axis: Axis) -> Span:
        return cls(literal(0, _INT32), literal(axis.size, _INT32), {})

    def is_whole(self, axis: Axis) -> Expr:
        return simplified(self.start.eq(0) & self.stop.eq(axis.size))


def narrowed(span: Span, axis: Axis, conditions: Iterable[Expr]) -> Span:
    """The part of `span` in which the conditions hold, leaving out those that are no interval."""
    start, stop, known = span.start.to(_INT64), span.stop.to(_INT64), dict(span.known)
    guards, uppers = [], []
    for condition in conditions:
        if axis not in sources(condition):
            guards.append(condition)
        elif not (found := bound(condition, axis)):
            continue
        elif found.upper:
            uppers.append(found.limit)
        else:
            start = minimum(maximum(start, found.limit), stop)
        known[condition] = TRUE
    for limit in uppers:
        stop = maximum(minimum(stop, limit), start)
    stop = select(all_of(guards), stop, start)
    return Span(simplified(start.to(_INT32)), simplified(stop.to(_INT32)), known)


def split(span: Span, axis: Axis, roots: Sequence[Expr]) -> tuple[Span, dict[Expr, Expr]]:
    """The part of `span` in which the accesses need no masks, and what is known outside it."""
    masks, conditions = [], []
    plain: dict[Expr, Expr] = {}
    for node in walk(substitute(roots, span.known)):
        if node.kind in ACCESSES and axis in sources(node):
            needed, replaced = usual_case(node.args[1], axis)
            masks.append(node.args[2])
            conditions += [*conjuncts(node.args[2]), *needed]
            plain |= replaced
    inside = narrowed(span._replace(known={}), axis, dict.fromkeys(conditions))
    used = set(inside.known)
    outside = {mask: FALSE for mask in masks if used and used <= set(conjuncts(mask))}
    if len(used) == 1:
        outside |= dict.fromkeys(used, FALSE)
    return inside._replace(known=inside.known | plain), outside


def in_vectors(
    span: Span, inside: Span, outside: dict[Expr, Expr], width: int
) -> list[Span] | None:
    """Whole vectors of `inside`, one vector under the original masks, and the rest of `span`.

    No part is then left with a remainder that the C compiler would run one element at a time.
    """
    if inside.start.kind != "const" or inside.start.value:
        return None
    full, reach = inside.stop & -width, inside.stop + (width - 1) & -width
    parts = [inside._replace(stop=simplified(full), known=span.known | inside.known)]
    if simplified(full) is not simplified(reach):
        parts.append(Span(simplified(full), simplified(reach), {}, width))
    if span.stop is not inside.stop:
        parts.append(Span(simplified(reach), span.stop, span.known | outside))
    return parts


def with_linear_addresses(roots: Sequence[Expr], axis: Axis) -> tuple[Expr, ...]:
    """Write offsets as `start + step * coordinate` in 64 bits, which compilers see through."""

    def change(node: Expr) -> Expr:
        if node.kind not in ACCESSES or (step := slope(node.args[1], axis)) is None:
            return node
        base, offset, *rest = node.args
        linear = at_start(offset, axis) + step * axis.coordinate.to(_INT64)
        return node.with_args([base, simplified(linear), *rest])

    return rewrite(roots, change)
