"""One thread runs a program, and walks each tile in loops that the C compiler vectorizes."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

from phisdk.codegen.lower.base import Lowering
from phisdk.codegen.lower.bounds import Span, in_vectors, narrowed, split, with_linear_addresses
from phisdk.codegen.lower.dot import lower_dot
from phisdk.codegen.lower.serial_reductions import lower_reduce, lower_scan, reduce_while_assigning
from phisdk.codegen.lower.statements import Features
from phisdk.codegen.lower.transposition import Transposer
from phisdk.codegen.target import Target
from phisdk.core.dtype import DataType
from phisdk.core.shapes import Shape
from phisdk.ir.expr import Expr, walk
from phisdk.ir.simplify import substitute
from phisdk.ir.statements import (
    Assign,
    Block,
    Dot,
    If,
    Reduce,
    Scan,
    map_expressions,
    walk_statements,
)
from phisdk.ir.tiles import (
    ACCESSES,
    TRUE,
    Axis,
    axes_in,
    axes_of,
    conjuncts,
    exact_sum,
    select,
    shape_of,
)

SHORT_AXIS = 128
"""Up to this size, a loop with run-time bounds costs more to start than to run."""


def _roots(body: Block) -> list[Expr]:
    return [root for statement in walk_statements(body) for root in statement.expressions]


def _knowing(body: Block, known: Mapping[Expr, Expr]) -> Block:
    return map_expressions(body, partial(substitute, replacements=known))


class SerialLowering(Lowering):
    def __init__(self, target: Target, features: Features, vectorizes: bool) -> None:
        super().__init__(target)
        self.features, self.vectorizes = features, vectorizes
        self.transposer = Transposer(self) if vectorizes and features.shuffles else None

    def lanes(self, dtype: DataType) -> int:
        return max(self.target.vector_bytes // dtype.itemsize, 1)

    def lowered(self, block: Block) -> Block:
        waiting = deque(block)
        with self.into([]) as result:
            while waiting:
                statement = waiting.popleft()
                if waiting and reduce_while_assigning(self, statement, waiting[0]):
                    waiting.popleft()
                else:
                    self.lower(statement)
        return result

    def lower_reduce(self, statement: Reduce) -> None:
        lower_reduce(self, statement)

    def lower_scan(self, statement: Scan) -> None:
        lower_scan(self, statement)

    def lower_dot(self, statement: Dot) -> None:
        lower_dot(self, statement)

    def lower_assign(self, statement: Assign) -> None:
        if not (self.transposer and self.transposer.assign(statement)):
            super().lower_assign(statement)

    def each(
        self,
        shape: Shape,
        mask: Expr,
        body: Block,
        *,
        inner: Axis | None = None,
        in_order: bool = False,
    ) -> None:
        axes = axes_in(shape)
        if not axes:
            self.block += _knowing(body, {})
            return
        inner = inner or axes[-1]
        outer = [axis for axis in axes if axis != inner]
        if self.transposer and len(outer) == 1 and not in_order:
            body = _knowing(body, self.transposer.stage(shape, mask, _roots(body), inner))
        simd = self.vectorizes and not in_order
        is_short = inner.size <= SHORT_AXIS
        slow = self._precompute_wraparound(inner, _roots(body)) if simd and outer else {}
        with self.rows(outer, inner, mask) as (known, span):
            body = _knowing(body, known)
            if not simd:
                return self._run(span, inner, body, simd)
            roots = _roots(body)
            plain, *others = self.parts(span, inner, roots, self._vector_length(roots))
            is_full = plain.is_whole(inner)
            if is_short and is_full is not TRUE:
                with self.into([]) as fast:
                    self._run(Span.whole(inner)._replace(known=plain.known), inner, body, simd)
                with self.into([]) as general:
                    self._run(Span.whole(inner)._replace(known=slow), inner, body, simd)
                self.add(If(is_full, fast, general))
            else:
                self._run(plain, inner, body, simd)
                for part in others:
                    self._run(part._replace(known=slow | part.known), inner, body, simd)

    def _vector_length(self, roots: list[Expr]) -> int:
        """The compiler fills a register with the narrowest type that the loop moves."""
        sizes = [node.dtype.itemsize for node in walk(roots) if node.kind in ACCESSES]
        return max(self.target.vector_bytes // min([*sizes, 4]), 1)

    @contextmanager
    def rows(
        self, outer: list[Axis], inner: Axis, mask: Expr
    ) -> Iterator[tuple[dict[Expr, Expr], Span]]:
        """Loops over the `outer` axes as far as `mask` allows.

        Yields what then holds, and the part of `inner` that the rest of the mask allows.
        """
        known: dict[Expr, Expr] = {}
        waiting = conjuncts(mask)
        with ExitStack() as loops:
            for depth, axis in enumerate(outer):
                later = {*outer[depth + 1 :], inner}
                ready = [x for x in waiting if later.isdisjoint(axes_of(x))]
                span = narrowed(Span.whole(axis), axis, ready)
                known |= span.known
                waiting = [x for x in waiting if x not in known]
                loops.enter_context(self.loop(span.start, span.stop, over=axis))
            yield known, narrowed(Span.whole(inner), inner, waiting)

    def parts(self, span: Span, axis: Axis, roots: list[Expr], width: int) -> list[Span]:
        """The part of `span` that needs no masks, and then the others."""
        inside, outside = split(span, axis, roots)
        if axis.size % width == 0 and (parts := in_vectors(span, inside, outside, width)):
            return parts
        known = span.known | outside
        others = [Span(span.start, inside.start, known), Span(inside.stop, span.stop, known)]
        inside = inside._replace(known=span.known | inside.known)
        return [inside, *(part for part in others if part.start is not part.stop)]

    def _run(self, span: Span, axis: Axis, body: Block, simd: bool) -> None:
        body = _knowing(body, span.known)
        if simd:
            body = map_expressions(body, partial(with_linear_addresses, axis=axis))
        if not span.width:
            with self.loop(span.start, span.stop, over=axis, simd=simd):
                self.block += body
            return
        with self.when(span.start < span.stop), self.loop(0, span.width, simd=simd) as lane:
            self.block += _knowing(body, {axis.coordinate: exact_sum(span.start, lane)})

    def _precompute_wraparound(self, inner: Axis, roots: list[Expr]) -> dict[Expr, Expr]:
        """An edge tile that wraps around with `%` should divide once, and not in every row."""
        usual, _ = split(Span.whole(inner), inner, roots)
        found = {}
        for node in usual.known:
            if node.kind == "fmod" and axes_of(node) == [inner]:
                tile = self.tile(node.dtype, shape_of([inner], inner.position + 1))
                x, y = node.args
                wraps = ~narrowed(Span.whole(inner), inner, [x < y, x >= 0]).is_whole(inner)
                with self.when(wraps):
                    self.lower(Assign(tile, node))
                found[node] = select(wraps, tile.value, x)
        return found
