"""Reading across the grain: copy in the order of memory, then transpose with vector shuffles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from phisdk.codegen.lower.bounds import Span, narrowed
from phisdk.codegen.lower.statements import LoadVector, Shuffle, StoreVector, Vector
from phisdk.core.shapes import Shape
from phisdk.ir.affine import reading_axis
from phisdk.ir.expr import Expr, walk
from phisdk.ir.simplify import substitute
from phisdk.ir.statements import Assign
from phisdk.ir.tiles import Axis, Tile, axes_in, axes_of, conjuncts, exact_sum, literal

if TYPE_CHECKING:
    from phisdk.codegen.lower.serial import SerialLowering

LARGEST_TILE = 1 << 16


class Transposer:
    def __init__(self, lowering: SerialLowering) -> None:
        self.lowering = lowering

    def assign(self, statement: Assign) -> bool:
        """Lowers the statement if all of its value lies the other way round."""
        axes, target = axes_in(statement.shape), statement.target
        fits = len(axes) == 2 and target.dtype.compute is target.dtype
        if not (fits and self._is_across(statement.value, *axes)):
            return False
        self._transpose(target, statement.value, statement.mask, *axes)
        return True

    def stage(
        self, shape: Shape, mask: Expr, roots: Sequence[Expr], inner: Axis
    ) -> dict[Expr, Expr]:
        """Replacements for what `roots` read across `inner`, from tiles that lie along it."""
        (outer,) = (axis for axis in axes_in(shape) if axis != inner)
        staged: dict[Expr, Expr] = {}
        for node in walk(roots):
            if node.kind in ("load", "element") and self._is_across(node, outer, inner):
                wide = node.to(node.dtype.compute)
                tile = self.lowering.tile(wide.dtype, (outer.size, inner.size))
                self._transpose(tile, wide, mask, outer, inner)
                element = tile.at([outer.coordinate, inner.coordinate])
                staged |= {node: element.to(node.dtype), wide: element}
        return staged

    def _is_across(self, value: Expr, outer: Axis, inner: Axis) -> bool:
        dtype = value.dtype.compute
        lanes = self.lowering.lanes(dtype)
        in_blocks = (
            dtype.itemsize >= 4 and lanes > 1 and not (outer.size % lanes or inner.size % lanes)
        )
        fits = outer.size * inner.size <= LARGEST_TILE
        return in_blocks and fits and reading_axis(value) == outer

    def _transpose(self, target: Tile, value: Expr, mask: Expr, outer: Axis, inner: Axis) -> None:
        """`target` has rows along `outer` and columns along `inner`, and perhaps axes of size 1."""
        lowering, lanes = self.lowering, self.lowering.lanes(target.dtype)
        is_tile = value.kind == "element" and value.value.size == target.size
        if (
            is_tile
            and axes_of(*value.args)
            and all(x.kind in ("axis", "const") for x in value.args)
        ):
            source = value
        else:
            tile = lowering.tile(value.dtype, (inner.size, outer.size))
            swapped = {
                inner.coordinate: Axis(0, inner.size).coordinate,
                outer.coordinate: Axis(1, outer.size).coordinate,
            }
            lowering.lower(Assign(tile, *substitute([value, mask], swapped)))
            source = tile.at([inner.coordinate, outer.coordinate])
        own = iter([outer.coordinate, inner.coordinate])
        zero = Axis(0, 1).coordinate
        cell = target.at(next(own) if size > 1 else zero for size in target.shape)

        def stop(axis: Axis) -> Expr:
            conditions = [x for x in conjuncts(mask) if axes_of(x) == [axis]]
            return narrowed(Span.whole(axis), axis, conditions).stop

        def at(node: Expr, row: Expr, column: Expr) -> Expr:
            return substitute([node], {outer.coordinate: row, inner.coordinate: column})[0]

        with (
            lowering.loop(0, stop(inner), lanes) as column,
            lowering.loop(0, stop(outer), lanes) as row,
        ):
            steps = [literal(i, row.dtype) for i in range(lanes)]
            vectors = [self._vector(target, lanes) for _ in steps]
            for vector, step in zip(vectors, steps, strict=True):
                lowering.add(LoadVector(vector, at(source, row, exact_sum(column, step))))
            for _ in range(lanes.bit_length() - 1):
                vectors = self._interleaved(target, vectors)
            for vector, step in zip(vectors, steps, strict=True):
                lowering.add(StoreVector(at(cell, exact_sum(row, step), column), vector))

    def _vector(self, like: Tile, lanes: int) -> Vector:
        return Vector(self.lowering.tile(like.dtype).name, like.dtype, lanes)

    def _interleaved(self, like: Tile, vectors: list[Vector]) -> list[Vector]:
        """A perfect shuffle of the square. It takes log2(lanes) of them to transpose it."""
        lanes, half = len(vectors), len(vectors) // 2
        result = []
        for first, second in zip(vectors[:half], vectors[half:], strict=True):
            for start in (0, half):
                picked = tuple(start + i // 2 + i % 2 * lanes for i in range(lanes))
                result.append(self._vector(like, lanes))
                self.lowering.add(Shuffle(result[-1], first, second, picked))
        return result
