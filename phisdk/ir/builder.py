"""Writing statements, with `with` blocks for control flow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from phisdk.core.dtype import DataType
from phisdk.core.shapes import Shape
from phisdk.ir.expr import Expr
from phisdk.ir.simplify import simplified, substitute
from phisdk.ir.statements import Assign, Block, Combiner, For, If, Reduce, Statement
from phisdk.ir.tiles import FALSE, TRUE, Axis, Tile, literal


class Builder:
    def __init__(self, prefix: str) -> None:
        """`prefix` starts the name of each new tile, and must be this builder's own."""
        self.block: Block = []
        self._prefix, self._serial = prefix, count()

    def tile(self, dtype: DataType, shape: Shape = ()) -> Tile:
        return Tile(f"{self._prefix}{next(self._serial)}", dtype, shape)

    def add(self, statement: Statement) -> None:
        self.block.append(statement.with_expressions(substitute(statement.expressions, {})))

    def assign(self, value: Expr, shape: Shape = (), mask: Expr = TRUE) -> Tile:
        """A new tile that holds `value`."""
        target = self.tile(value.dtype, shape)
        self.add(Assign(target, value, mask))
        return target

    def reduce(
        self, values: Sequence[Expr], shape: Shape, axis: int, combiner: Combiner, mask: Expr = TRUE
    ) -> tuple[Tile, ...]:
        kept = (*shape[:axis], 1, *shape[axis + 1 :])
        results = tuple(self.tile(value.dtype, kept) for value in values)
        self.add(Reduce(results, shape, axis, tuple(values), combiner, mask))
        return results

    @contextmanager
    def into(self, block: Block) -> Iterator[Block]:
        outside, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outside

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self.into([]) as body:
            yield
        condition = simplified(condition)
        if condition is TRUE:
            self.block += body
        elif body and condition is not FALSE:
            self.add(If(condition, body))

    @contextmanager
    def loop(
        self,
        start: Expr | int,
        stop: Expr | int,
        step: Expr | int = 1,
        *,
        over: Axis | None = None,
        simd: bool = False,
    ) -> Iterator[Expr]:
        """Yields the counter: a new variable, or the coordinate along the axis `over`."""
        dtype = next((x.dtype for x in (stop, start) if isinstance(x, Expr)), DataType.int32)
        limits = [x if isinstance(x, Expr) else literal(x, dtype) for x in (start, stop, step)]
        counter = over or self.tile(dtype)
        with self.into([]) as body:
            yield counter.coordinate if isinstance(counter, Axis) else counter.value
        first, end, stride = map(simplified, limits)
        is_empty = first is end or (first.kind == end.kind == "const" and first.value > end.value)
        if body and not is_empty:
            self.add(For(counter, first, end, stride, body, simd))
