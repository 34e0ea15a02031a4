"""Pointwise work, reductions, scans and scatters.

A program holds a tile of rows, and passes along them once for each stage of reductions and once
more to store. When programs share a row, each pass is a launch of its own, which leaves one partial
result a program for the later ones to combine.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from phisdk.codegen.emit.base import Emitter
from phisdk.codegen.loops import SCANS, Loops, Store
from phisdk.codegen.schedule.types import Schedule
from phisdk.ir import statements as ir
from phisdk.ir.combiners import combiner_for
from phisdk.ir.expr import Expr
from phisdk.ir.functions import fmod, minimum, trunc_divide
from phisdk.ir.tiles import Axis, Tile, all_of, buffer, literal, load, select, shape_of, store


def passes(loops: Loops) -> list[list[Expr]]:
    """The reductions of each pass before the last. A scan needs the totals of earlier parts."""
    return loops.stages + [[_total(scan)] for scan in loops.scans]


def _total(scan: Expr) -> Expr:
    return Expr(SCANS[scan.kind], scan.dtype, scan.args)


def _combiner(reduction: Expr) -> ir.Combiner:
    return combiner_for(reduction.kind, reduction.dtype)


class RowEmitter(Emitter):
    def __init__(self, loops: Loops, schedule: Schedule) -> None:
        super().__init__(loops, schedule)
        is_flat = not schedule.rows.dims and schedule.form == "pointwise"
        self.rank = 1 if is_flat else 2
        self.columns = Axis(0 if schedule.rows_adjoin or is_flat else 1, schedule.columns.block)
        self.rows = Axis(1 - self.columns.position, schedule.rows.block)
        self.shape = shape_of([self.rows, self.columns], self.rank)
        self.row_shape = shape_of([self.rows], self.rank)
        self.row_tile, self.part = self.program, literal(0, self.index)
        if is_flat:
            self.row_tile, self.part = self.part, self.program
        elif schedule.form in ("pointwise", "split"):
            spread = self.integer("spread")
            self.row_tile, self.part = (
                trunc_divide(self.program, spread),
                fmod(self.program, spread),
            )
        self.in_rows = self.enter("rows", schedule.rows, self.rows, self.row_tile)
        self.partials: dict[Expr, str] = {}

    def kernel(self) -> ir.Kernel:
        if self.schedule.form != "split":
            for stage in self.loops.stages:
                self._reduce(stage)
            self._finish()
            return self.finish()
        stages = passes(self.loops)
        for number, stage in enumerate([*stages, []]):
            self.results = {}
            with self.when(self.integer("stage").eq(number)) if stages else nullcontext():
                self._combine_partials()
                if stage:
                    self._leave_partials(stage)
                else:
                    self._finish()
        return self.finish()

    @contextmanager
    def _each_block(self) -> Iterator[Expr]:
        """A pass along the rows. Yields which positions of the tile exist."""
        first, count = self.part, self.integer("column_tiles")
        if self.schedule.form == "split":
            first = self.part * self.integer("chunk")
            count = minimum(first + self.integer("chunk"), count)
        is_one_tile = self.schedule.form in ("pointwise", "whole")
        with nullcontext(first) if is_one_tile else self.loop(first, count) as number:
            in_columns = self.enter("columns", self.schedule.columns, self.columns, number)
            yield all_of([self.in_rows, in_columns])

    # Reductions

    def _reduced(self, reduction: Expr, value: Expr, mask: Expr) -> Expr:
        axis = self.columns.position
        return self.reduce([value], self.shape, axis, _combiner(reduction), mask)[0].value

    def _reduce(self, stage: Sequence[Expr]) -> None:
        if self.schedule.form == "whole":
            with self._each_block() as inside:
                values = self.values(*(node.args[0] for node in stage))
                for node, value in zip(stage, values, strict=True):
                    self.results[node] = self._reduced(node, value, inside)
            return
        # Between threads a reduction is slow, so they each keep a total until the end.
        by_position = self.schedule.columns.flat
        shape = self.shape if by_position else self.row_shape
        totals = [self.assign(_combiner(node).identities[0], shape) for node in stage]
        with self._each_block() as inside:
            values = self.values(*(node.args[0] for node in stage))
            for node, total, value in zip(stage, totals, values, strict=True):
                if by_position:
                    value = select(inside, value, _combiner(node).identities[0])
                else:
                    value = self._reduced(node, value, inside)
                self._accumulate(node, total, value)
        for node, total in zip(stage, totals, strict=True):
            self.results[node] = total.value
            if by_position:
                self.results[node] = self._reduced(node, total.value, all_of([]))

    def _accumulate(self, reduction: Expr, total: Tile, value: Expr) -> None:
        (combined,) = _combiner(reduction)([total.value], [value])
        self.add(ir.Assign(total, combined, self.in_rows))

    def _partial_offset(self, part: Expr) -> Expr:
        slot = self.row_tile * self.integer("parts") + part
        return slot * self.rows.size + self.rows.coordinate

    def _leave_partials(self, stage: Sequence[Expr]) -> None:
        self._reduce(stage)
        for node in stage:
            name = self.partials[node] = f"partial{len(self.partials)}"
            self.buffers.append(ir.Buffer(name, node.dtype))
            access = store(
                buffer(name), self._partial_offset(self.part), self.results[node], self.in_rows
            )
            self.add(ir.Store(self.row_shape, (access,)))

    def _combine_partials(self) -> None:
        """Finishes what earlier launches began. A scan starts from the parts before its own."""
        parts = self.columns._replace(size=self.schedule.most_parts)
        shape = shape_of([self.rows, parts], self.rank)
        count = self.part if self.loops.scans else self.integer("parts")
        mask = all_of([self.in_rows, parts.coordinate.to(self.index) < count])
        for node, name in self.partials.items():
            value = load(buffer(name), self._partial_offset(parts.coordinate), node.dtype, mask)
            (total,) = self.reduce([value], shape, parts.position, _combiner(node), mask)
            self.results[node] = total.value

    # The last pass

    def _finish(self) -> None:
        along = [x for x in self.loops.stores if is_along_rows(self.loops, x)]
        per_row = [x for x in self.loops.stores if x not in along]
        in_first_part = all_of([self.in_rows, self.part.eq(0)])
        accesses = self.accesses(per_row, in_first_part)
        if not passes_along_rows(self.loops):
            self.report(self.loops.faults, self.rank)
        else:
            # An output may be an input's own memory, so every load comes before any store.
            early = [self.assign(x.args[3], self.row_shape, self.in_rows) for x in accesses]
            pairs = zip(accesses, early, strict=True)
            accesses = tuple(x.with_args([*x.args[:3], tile.value]) for x, tile in pairs)
            self._store_along_rows(along)
        if accesses:
            self.add(ir.Store(self.row_shape, accesses))

    def _store_along_rows(self, stores: Sequence[Store]) -> None:
        carries = {}
        for scan in self.loops.scans:
            start = self.results.get(_total(scan), _combiner(_total(scan)).identities[0])
            carries[scan] = self.assign(start, self.row_shape)
        with self._each_block() as inside:
            totals = {scan: self._scan(scan, carry, inside) for scan, carry in carries.items()}
            self.report(self.loops.faults, self.rank)
            self.write(stores, self.shape, inside)
            for scan, total in totals.items():
                if total is not None:
                    self._accumulate(_total(scan), carries[scan], total)

    def _scan(self, scan: Expr, carry: Tile, inside: Expr) -> Expr | None:
        """Scans one block. Returns its total, if another block may follow."""
        (value,), combiner = self.values(*scan.args), _combiner(_total(scan))
        running = self.tile(scan.dtype, self.shape)
        self.add(ir.Scan((running,), self.shape, self.columns.position, (value,), combiner, inside))
        (self.results[scan],) = combiner([carry.value], [running.value])
        return None if self.schedule.form == "whole" else self._reduced(_total(scan), value, inside)


def is_along_rows(loops: Loops, store: Store) -> bool:
    moves = store.operand.varies or store.accumulate or not loops.varying.isdisjoint(store.roots)
    return moves or not loops.inner


def passes_along_rows(loops: Loops) -> bool:
    """Whether the last pass visits every element, rather than storing one value for each row."""
    checks_each = any(fault.condition in loops.varying for fault in loops.faults)
    return checks_each or any(is_along_rows(loops, store) for store in loops.stores)
