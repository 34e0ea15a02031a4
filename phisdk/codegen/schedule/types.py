"""What the scheduler decides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from phisdk.codegen.loops import Loops, Lowered
from phisdk.codegen.target import Target
from phisdk.core.shapes import ceil_div

Form = Literal["pointwise", "whole", "looped", "split", "product"]
"""A program takes one tile; a tile holds whole rows; a program loops along its rows; several
programs share a row and meet in scratch memory; a program loops over a matrix product's depth."""


class Tiling(NamedTuple):
    """How one axis of a program's tile covers some dimensions of the loops."""

    dims: tuple[int, ...] = ()
    block: int = 1
    """The size of the tile's axis."""
    flat: bool = True
    """Whether the axis runs on through all the dimensions. If not it lies within the last, where
    accesses are contiguous, and a run-time step says how much of the block is used."""

    def tiles(self, sizes: Sequence[int], step: int) -> int:
        """How many tiles it takes."""
        own = [sizes[dim] for dim in self.dims]
        if self.flat:
            return ceil_div(math.prod(own), self.block)
        return math.prod(own[:-1]) * ceil_div(own[-1], step)


class Schedule(NamedTuple):
    """Everything that changes the code."""

    form: Form
    rows: Tiling
    columns: Tiling = Tiling()
    rows_adjoin: bool = False
    """Whether neighbouring rows are the neighbours in memory, and so the tile's last axis."""
    depth: Tiling = Tiling()
    most_parts: int = 1
    """How many programs can share a row."""
    uses_atomics: bool = False
    is_tiny: bool = False


class Scheduled(NamedTuple):
    """A schedule, and the run-time choices for one call."""

    lowered: Lowered
    schedule: Schedule
    row_step: int = 0
    column_step: int = 0
    """0 stands for the whole block, as it does for the rows."""
    parts: int = 1
    warps: int = 4


def accumulates(loops: Loops) -> bool:
    return any(store.accumulate for store in loops.stores)


def goes_in_order(loops: Loops, target: Target) -> bool:
    """Whether the elements of a row must be taken one at a time.

    Part of a running product could overflow where the whole does not, and colliding additions
    need atomics.
    """
    if accumulates(loops):
        widest = max(store.value.dtype.itemsize for store in loops.stores)
        return not target.is_serial and max(widest, 4) > target.atomic_bytes
    return any(scan.kind == "cumprod" and scan.dtype.is_float for scan in loops.scans)


def row_dims(loops: Loops) -> tuple[int, ...]:
    return tuple(range(len(loops.outer)))


def column_dims(loops: Loops) -> tuple[int, ...]:
    return tuple(range(len(loops.outer), len(loops.sizes)))


def transposed_dim(lowered: Lowered) -> int | None:
    """For pointwise work: a dimension other than the last in which some tensor is contiguous."""
    sizes = lowered.sizes
    for operand in lowered.loops.operands:
        if operand.dtype and isinstance(operand.outer[-1], str) and 1 in operand.outer:
            dim = operand.outer.index(1)
            if min(sizes[dim], sizes[-1]) >= 16:
                return dim
    return None
