"""How the rows and columns of a generated kernel are shared among programs. Never a search."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from phisdk.plugin import Lowered, Operand
from phisdk_kernels import Machine
from phisdk_kernels.launch.spec import ceil_div, power_of_two

Form = Literal["flat", "whole", "looped", "split"]
"""Pointwise; a row fits in a tile; a program walks a row; several programs share a row."""

MOST_PARTS = 1024
_INTERPRETED_TILE = 2**18
_TILE = 2048


class Tiling(NamedTuple):
    form: Form
    rows: int
    block: int = 1
    warps: int = 4
    parts: int = 1
    """How many programs share a row."""

    @property
    def registers(self) -> int:
        """All that a thread can have. Left to choose, NVIDIA's assembler sometimes spills."""
        return min(255, 65_536 // (32 * self.warps))

    @property
    def most_parts(self) -> int:
        return min(_TILE // self.rows, MOST_PARTS) if self.form == "split" else 1


def arrange(machine: Machine, lowered: Lowered) -> tuple[Lowered, Tiling]:
    loops = lowered.loops
    if machine.wants_large_tiles:
        block = power_of_two(lowered.length, most=2**16)
        form: Form = "flat" if not loops.inner else "whole" if lowered.length <= block else "looped"
        rows = power_of_two(lowered.rows, most=_INTERPRETED_TILE // block)
        return lowered, Tiling(form, rows, block)
    if loops.inner:
        if lowered.rows == 1:  # a step to a second row would hide that this one is aligned
            lowered = _changed(lowered, lambda x: x._replace(outer=(0,)))
        return lowered, _along_rows(machine, lowered)
    if _transposes(lowered):
        lowered = _changed(
            lowered,
            lambda x: x._replace(outer=x.outer[:-1], inner=x.outer[-1:]),
            outer=loops.outer[:-1],
            inner=loops.outer[-1:],
        )
        return lowered, Tiling("split", 64, 32, 8, ceil_div(lowered.length, 32))
    sizes = [operand.dtype.itemsize for operand in loops.operands if operand.dtype]
    per_thread = max(16 // min(sizes), 8 if sum(sizes) <= 16 else 4)
    return lowered, Tiling("flat", 4 * machine.warp_size * per_thread)


def _transposes(lowered: Lowered) -> bool:
    """Square tiles let both a tensor and its transpose move in whole cache lines."""
    loops = lowered.loops
    if len(loops.outer) < 2 or min(lowered.values[name] for name in loops.outer[-2:]) < 16:
        return False
    return any(x.dtype and x.outer[-2] == 1 and x.outer[-1] not in (0, 1) for x in loops.operands)


def _changed(lowered: Lowered, change: Callable[[Operand], Operand], **sizes: Any) -> Lowered:
    loops = lowered.loops
    operands = tuple(map(change, loops.operands))
    stores = tuple(store._replace(operand=change(store.operand)) for store in loops.stores)
    return replace(lowered, loops=replace(loops, operands=operands, stores=stores, **sizes))


def _along_rows(machine: Machine, lowered: Lowered) -> Tiling:
    rows, length = lowered.rows, lowered.length
    streamed = [x for x in lowered.loops.operands if x.dtype and x.varies]
    if rows > 1 and any(x.outer[-1] == 1 != x.inner[-1] for x in streamed):
        # Neighbouring rows are the neighbours in memory.
        height = power_of_two(rows, most=64)
        widest = _TILE // height
    else:
        row_bytes = sum(max(x.dtype.itemsize, 4) for x in streamed if x.dtype)
        height, widest = 1, 8192 if row_bytes <= 16 else 4096 if row_bytes <= 32 else _TILE
    if length <= widest:
        block = power_of_two(length, least=4)
        elements = max(block * height, 1024)
        warps = 4 if elements == 1024 else 8 if elements <= widest // 2 or height > 1 else 16
        return Tiling("whole", elements // block, block, warps)
    block = _TILE // height
    looped = Tiling("split", height, block, 256 // machine.warp_size)
    wanted = ceil_div(4 * machine.processors, ceil_div(rows, height))
    parts = min(wanted, length // (4 * block), looped.most_parts)
    return looped._replace(parts=parts) if parts > 2 else looped._replace(form="looped")
