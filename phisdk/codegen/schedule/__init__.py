"""The scheduler: how the dimensions of `Loops` are divided among programs, loops and tiles.

It reads one `Target` and returns data. It follows rules, and never searches.
"""

from __future__ import annotations

from phisdk.codegen.loops import Lowered
from phisdk.codegen.schedule.lanes import for_lanes
from phisdk.codegen.schedule.product import for_product
from phisdk.codegen.schedule.serial import for_one_thread
from phisdk.codegen.schedule.tiny import TINY, for_tiny_call
from phisdk.codegen.schedule.types import Scheduled
from phisdk.codegen.target import Target


def schedule(lowered: Lowered, target: Target, in_place: bool) -> Scheduled:
    """`in_place` says that an output may be an input too."""
    is_tiny = lowered.rows * lowered.length <= TINY and not target.compiles_tiles
    if is_tiny and (tiny := for_tiny_call(lowered, target)):
        return tiny
    if product := for_product(lowered, target):
        return product
    # The programs that share a row would race to read and write what it has only one of.
    may_split = not in_place or len({x.operand.varies for x in lowered.loops.stores}) == 1
    return (for_one_thread if target.is_serial else for_lanes)(lowered, target, may_split)
