"""A group of threads runs a program. Neighbouring threads take neighbouring positions of a tile.

A tile that each thread reads only where it wrote stays in that thread's registers. The others live
in shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from phisdk.codegen.lower.base import Lowering, flattened, padded
from phisdk.codegen.lower.statements import LANE, Set, Together
from phisdk.core.dtype import DataType
from phisdk.core.errors import NoKernelError
from phisdk.core.shapes import Shape, contiguous_strides
from phisdk.ir.affine import reading_axis
from phisdk.ir.expr import Expr, rewrite, walk
from phisdk.ir.functions import maximum
from phisdk.ir.simplify import simplified, substitute
from phisdk.ir.statements import (
    Assign,
    Atomic,
    Block,
    Dot,
    Reduce,
    Scan,
    Statement,
    map_expressions,
    walk_statements,
)
from phisdk.ir.tiles import (
    TRUE,
    Axis,
    Tile,
    all_of,
    axes_in,
    axes_of,
    conjuncts,
    coordinates,
    flat_index,
    literal,
    select,
)

_INT32 = DataType.int32
_ZERO = literal(0, _INT32)


def _own(turn: Expr) -> Expr:
    """The index of the element that this thread takes in a turn."""
    return Expr("own", _INT32, (turn,))


def _moved(values: Sequence[Expr], axis: Axis, coordinate: Expr) -> tuple[Expr, ...]:
    return substitute(values, {axis.coordinate: coordinate})


class GroupLowering(Lowering):
    def each(
        self,
        shape: Shape,
        mask: Expr,
        body: Block,
        *,
        inner: Axis | None = None,
        in_order: bool = False,
    ) -> None:
        size, threads = math.prod(shape), self.target.group_size
        body = map_expressions(body, flattened)
        # Every thread keeps its own copy of a scalar.
        is_scalar = size == 1 and all(isinstance(statement, Set) for statement in body)
        with self.into([]) as step:
            if size == 1:
                with self.when(TRUE if is_scalar else LANE.value.eq(0)):
                    self.block += map_expressions(body, partial(substitute, replacements={}))
            elif size <= threads:
                with self.when(TRUE if size == threads else LANE.value < size):
                    self.block += self._at(shape, _ZERO, body)
            else:
                with self.loop(0, size // threads) as turn:
                    self.block += self._at(shape, turn, body)
        self.add(Together(step))

    def _at(self, shape: Shape, turn: Expr, body: Block) -> Block:
        position, strides = self._position(turn), contiguous_strides(shape)
        known = {
            axis.coordinate: position >> strides[axis.position].bit_length() - 1 & axis.size - 1
            for axis in axes_in(shape)
        }
        index = simplified(flat_index(coordinates(shape), shape))

        def change(roots: Sequence[Expr]) -> tuple[Expr, ...]:
            roots = substitute(roots, {})
            whole = {
                node: node.with_args([_own(turn)])
                for node in walk(roots)
                if node.kind == "element" and node.args == (index,)
                if node.value.size == math.prod(shape)
            }
            return substitute(roots, known | whole)

        def place(statement: Statement) -> Statement:
            placed = statement.with_expressions(change(statement.expressions))
            if isinstance(statement, Set) and isinstance(placed, Set):
                pairs = zip(statement.tiles, statement.indices, placed.indices, strict=True)
                indices = tuple(
                    _own(turn)
                    if simplified(old) is index and tile.size == math.prod(shape)
                    else new
                    for tile, old, new in pairs
                )
                placed = replace(placed, indices=indices)
            return placed.with_blocks(lambda block: list(map(place, block)))

        return list(map(place, body))

    def _position(self, turn: Expr) -> Expr:
        return simplified(turn * self.target.group_size + LANE.value)

    def distributed(self, body: Block) -> tuple[Block, set[Tile]]:
        """Settles which tiles are divided among the threads' registers, and returns their parts."""
        indices: dict[Tile, set[str]] = {}
        for statement in walk_statements(body):
            reads = (x for x in walk(statement.expressions) if x.kind == "element" and x.args)
            cells: list[tuple[Tile, Expr]] = [(x.value, x.args[0]) for x in reads]
            if isinstance(statement, Set):
                cells += zip(statement.tiles, statement.indices, strict=True)
            for tile, index in cells:
                if tile.size > 1:
                    indices.setdefault(tile, set()).add(index.kind)
        turns = {tile: max(tile.size // self.target.group_size, 1) for tile in indices}
        parts = {
            tile: tile._replace(shape=(turns[tile],))
            for tile, kinds in indices.items()
            if kinds == {"own"}
        }

        def settled(tile: Tile, index: Expr) -> Expr:
            if index.kind != "own":
                return index
            return index.args[0] if tile in parts else self._position(index.args[0])

        def change(node: Expr) -> Expr:
            if node.kind != "element" or node.value not in indices:
                return node
            return parts.get(node.value, node.value).at([settled(node.value, node.args[0])])

        def place(statement: Statement) -> Statement:
            statement = statement.with_expressions(rewrite(statement.expressions, change))
            if isinstance(statement, Set):
                own = tuple(map(settled, statement.tiles, statement.indices))
                tiles = tuple(parts.get(tile, tile) for tile in statement.tiles)
                statement = replace(statement, tiles=tiles, indices=own)
            return statement.with_blocks(lambda block: list(map(place, block)))

        return list(map(place, map_expressions(body, flattened))), set(parts.values())

    def lower_atomic(self, statement: Atomic) -> None:
        result = statement.result
        if result and result.size == 1:
            # One thread performs it, and tells the others through shared memory.
            mailbox = self.tile(result.dtype, (2,))
            super().lower_atomic(statement)
            with self.into([]) as step, self.when(LANE.value.eq(0)):
                self.add(Set.of([mailbox.at([_ZERO])], [result.value]))
            self.add(Together(step))
            self.lower(Assign(result, mailbox.at([_ZERO])))
        else:
            super().lower_atomic(statement)
        if self.lacks_atomics and math.prod(statement.shape) > 1:
            raise NoKernelError(f"the device has no atomic operations on {statement.access.dtype}")

    def lower_reduce(self, statement: Reduce) -> None:
        """Each thread combines its own values if it can, and then a tree combines the threads'."""
        shape, values, combiner = statement.shape, padded(statement), statement.combiner
        axis = Axis(statement.axis, shape[statement.axis])
        inside = math.prod(shape[axis.position + 1 :])
        is_outermost = math.prod(shape[: axis.position]) == 1
        if is_outermost and inside <= self.target.group_size < math.prod(shape):
            values = self._combine_turns(statement, values)
            axis = Axis(axis.position, self.target.group_size // inside)
            shape = (*shape[: axis.position], axis.size, *shape[axis.position + 1 :])
        tiles = [self.tile(value.dtype, shape) for value in values]
        cells = [tile.value for tile in tiles]
        self.each(shape, TRUE, [Set.of(cells, values)])
        with self.loop(0, axis.size.bit_length() - 1) as level:
            half = literal(axis.size // 2, _INT32) >> level
            with self.into([]) as step, self.when(axis.coordinate < half):
                self.add(
                    Set.of(cells, combiner(cells, _moved(cells, axis, axis.coordinate + half)))
                )
            self.each(shape, TRUE, step)
        totals = _moved(cells, axis, _ZERO) if axis.size > 1 else cells
        results = [result.value for result in statement.results]
        self.each(statement.results[0].shape, TRUE, [Set.of(results, totals)])

    def _combine_turns(self, statement: Reduce, values: Sequence[Expr]) -> tuple[Expr, ...]:
        totals = [self.tile(value.dtype).value for value in values]
        first, later = Set.of(totals, values), Set.of(totals, statement.combiner(totals, values))
        shape = statement.shape
        with self.into([]) as step:
            self.block += self._at(shape, _ZERO, map_expressions([first], flattened))
            with self.loop(1, math.prod(shape) // self.target.group_size) as turn:
                self.block += self._at(shape, turn, map_expressions([later], flattened))
        self.add(Together(step))
        return tuple(totals)

    def lower_scan(self, statement: Scan) -> None:
        """In each round, every position takes in the one that lies twice as far back."""
        shape, axis = statement.shape, Axis(statement.axis, statement.shape[statement.axis])
        cells = [result.value for result in statement.results]
        self.each(shape, TRUE, [Set.of(cells, padded(statement))])
        if axis.size == 1:
            return
        drafts = [self.tile(cell.dtype, shape).value for cell in cells]
        passed = axis.size - 1 - axis.coordinate if statement.reverse else axis.coordinate
        with self.loop(0, axis.size.bit_length() - 1) as level:
            reach = literal(1, _INT32) << level
            back = maximum(passed - reach, 0)
            earlier = _moved(cells, axis, axis.size - 1 - back if statement.reverse else back)
            pairs = zip(statement.combiner(earlier, cells), cells, strict=True)
            values = [select(passed >= reach, combined, cell) for combined, cell in pairs]
            self.each(shape, TRUE, [Set.of(drafts, values)])
            self.each(shape, TRUE, [Set.of(cells, drafts)])

    def lower_dot(self, statement: Dot) -> None:
        result = statement.result
        left, right = (self._staged(statement, x) for x in (statement.left, statement.right))
        if statement.initial is not result.value:
            self.lower(Assign(result, statement.initial))
        with self.loop(0, statement.depth) as step:
            operands = [left, right]
            if statement.depth > 1:
                operands = list(_moved(operands, statement.depth_axis, step))
            self.lower(Assign(result, result.value + operands[0] * operands[1]))

    def _staged(self, dot: Dot, operand: Expr) -> Expr:
        """The operand in shared memory, to which it is copied in the order that it has now."""
        conditions = [x for x in conjuncts(dot.mask) if dot.depth_axis in axes_of(x)]
        operand = select(all_of(conditions), operand, literal(0, operand.dtype))
        operand = simplified(operand)
        if operand.kind == "element":
            return operand
        last = reading_axis(operand)
        order = sorted(axes_of(operand), key=lambda axis: axis == last)
        tile = self.tile(operand.dtype, tuple(axis.size for axis in order))
        moved = {x.coordinate: Axis(i, x.size).coordinate for i, x in enumerate(order)}
        self.lower(Assign(tile, substitute([operand], moved)[0]))
        return tile.at(axis.coordinate for axis in order)
