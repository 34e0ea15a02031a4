"""Matrix products, with whatever the formula does to their operands and to their results."""

from __future__ import annotations

from phisdk.codegen.emit.base import Emitter
from phisdk.codegen.schedule.product import factors, is_of_operands
from phisdk.ir.functions import fmod, trunc_divide
from phisdk.ir.statements import Dot, Kernel
from phisdk.ir.tiles import Axis, all_of, literal


class ProductEmitter(Emitter):
    def kernel(self) -> Kernel:
        schedule, (sums,) = self.schedule, self.loops.stages
        shape = schedule.rows.block, schedule.columns.block
        spread = self.integer("spread")
        in_rows = self.enter(
            "rows", schedule.rows, Axis(0, shape[0]), trunc_divide(self.program, spread)
        )
        in_columns = self.enter(
            "columns", schedule.columns, Axis(1, shape[1]), fmod(self.program, spread)
        )
        totals = [self.assign(literal(0, node.dtype), shape, in_rows) for node in sums]
        early = [x for x in self.loops.faults if is_of_operands(self.loops, x)]
        depth = Axis(2, schedule.depth.block)
        with self.loop(0, self.integer("depth_across")) as number:
            mask = all_of([in_rows, in_columns, self.enter("depth", schedule.depth, depth, number)])
            self.report(early, depth.position + 1)
            for node, total in zip(sums, totals, strict=True):
                pair = factors(self.loops, node, schedule.rows.dims[-1], schedule.columns.dims[-1])
                assert pair
                left, right = self.values(*pair)
                self.add(Dot(total, depth.size, left, right, total.value, mask))
        self.results = {node: total.value for node, total in zip(sums, totals, strict=True)}
        self.report([x for x in self.loops.faults if x not in early], len(shape))
        self.write(self.loops.stores, shape, all_of([in_rows, in_columns]))
        return self.finish(fuses_multiply_add=True)
