"""One kernel for all strides, where a launch costs more than the work."""

from __future__ import annotations

from dataclasses import replace

from phisdk.codegen.loops import Lowered, Step
from phisdk.codegen.schedule.types import (
    Form,
    Schedule,
    Scheduled,
    Tiling,
    accumulates,
    column_dims,
    goes_in_order,
    row_dims,
)
from phisdk.codegen.target import Target

TINY = 512
_RANKS = 4, 2
"""Rows and columns are padded to this many dimensions."""
_SPARE_INTEGERS = 24
"""At least as many as a schedule and a launch add."""


def argument_bytes(lowered: Lowered) -> int:
    """An upper bound on the size of the arguments of any kernel for these loops."""
    loops = lowered.loops
    buffers = sum(operand.dtype is not None for operand in loops.operands) + 3
    integers = (len(loops.integers) + _SPARE_INTEGERS) * (8 if loops.wide else 4)
    return 16 * buffers + 8 * len(loops.numbers) + integers


def for_tiny_call(lowered: Lowered, target: Target) -> Scheduled | None:
    lowered = _with_any_strides(lowered)
    if argument_bytes(lowered) > target.argument_bytes:
        return None
    loops, outer = lowered.loops, row_dims(lowered.loops)
    in_order = goes_in_order(loops, target)
    if target.is_serial:
        rows, columns = (outer, column_dims(loops)) if loops.inner else (outer[:-1], outer[-1:])
        tilings = Tiling(rows), Tiling(columns, 1 if in_order else TINY, flat=False)
    elif loops.inner:
        block = 1 if in_order else 32
        tilings = Tiling(outer, target.group_size // 32 or 1), Tiling(column_dims(loops), block)
    else:
        tilings = Tiling(), Tiling(outer, target.group_size)
    uses_atomics = accumulates(loops) and not (target.is_serial or in_order)
    form: Form = "looped" if loops.inner else "pointwise"
    return Scheduled(lowered, Schedule(form, *tilings, uses_atomics=uses_atomics, is_tiny=True))


def _with_any_strides(lowered: Lowered) -> Lowered:
    """The same work with every stride read at run time, and the ranks padded."""
    loops, known = lowered.loops, lowered.values
    kept = [node.value for node in loops.nodes if node.kind == "size"]
    kept += [fault.code for fault in loops.faults]
    values = {name: known[name] for name in kept}

    def named(prefix: str, steps: tuple[Step, ...], rank: int, padding: int) -> tuple[str, ...]:
        numbers = [padding] * (rank - len(steps)) + [known.get(str(n), n) for n in steps]
        fresh = {f"{prefix}{dim}": int(number) for dim, number in enumerate(numbers)}
        values.update(fresh)
        return tuple(fresh)

    outer_rank, inner_rank = _RANKS[0], _RANKS[1] if loops.inner else 0
    outer, inner = named("o", loops.outer, outer_rank, 1), named("e", loops.inner, inner_rank, 1)
    operands = {
        x: x._replace(
            outer=named(f"{x.name}_o", x.outer, outer_rank, 0),
            inner=named(f"{x.name}_e", x.inner, inner_rank, 0) if x.varies else (0,) * len(inner),
        )
        for x in loops.operands
    }
    general = replace(
        loops,
        outer=outer,
        inner=inner,
        operands=tuple(operands.values()),
        integers=tuple(values),
        stores=tuple(store._replace(operand=operands[store.operand]) for store in loops.stores),
    )
    return Lowered(general, values)
