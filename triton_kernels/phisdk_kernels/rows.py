"""Tensors as rows along one axis, for the kernels that reduce each row.

A view is (pointer, strides of the other axes, stride along the row). A span is (sizes of the
other axes, this program's rows, how many rows there are, the width).
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from .indexing import offset_of
from .launch import Buffer, Machine, Spec, Varying
from .launch.spec import ceil_div, collapse, needs_64_bits, power_of_two


@triton.jit
def row_span(shape: tl.tuple, tile: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """`shape` is (sizes, row count, width)."""
    return shape[0], tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS), shape[1], shape[2]


@triton.jit
def inside(span: tl.tuple, columns: tl.tensor) -> tl.tensor:
    return (span[1] < span[2])[:, None] & (columns < span[3])[None, :]


@triton.jit
def _cells(view: tl.tuple, span: tl.tuple, columns: tl.tensor) -> tl.tensor:
    return (view[0] + offset_of(span[1], span[0], view[1]))[:, None] + (columns * view[2])[None, :]


@triton.jit
def load_tile(
    view: tl.tuple, span: tl.tuple, columns: tl.tensor, other: tl.tensor,
    EVICTION: tl.constexpr = None,
) -> tl.tensor:  # fmt: skip
    cells = _cells(view, span, columns)
    return tl.load(cells, inside(span, columns), other, eviction_policy=EVICTION).to(tl.float32)


@triton.jit
def store_tile(view: tl.tuple, span: tl.tuple, columns: tl.tensor, values: tl.tensor) -> None:
    tl.store(
        _cells(view, span, columns), values.to(view[0].dtype.element_ty), inside(span, columns)
    )


@triton.jit
def load_per_row(pointer: tl.tensor, span: tl.tuple) -> tl.tensor:
    return tl.load(pointer + span[1], span[1] < span[2], other=0)[:, None]


@triton.jit
def store_per_row(pointer: tl.tensor, span: tl.tuple, values: tl.tensor) -> None:
    if pointer is not None:
        rows = span[1][:, None]
        tl.store(pointer + rows, values.to(pointer.dtype.element_ty), rows < span[2])


class RowTiling(NamedTuple):
    rows: int
    block: int
    warps: int
    whole: bool  # a row fits in one tile, and is read once


def row_tiling(machine: Machine, rows: int, width: int, *, adjacent: bool, held: int) -> RowTiling:
    """`held` is how many elements of a row one thread can keep in registers."""
    if machine.wants_large_tiles:
        block = power_of_two(width, most=2**16)
        return RowTiling(power_of_two(rows, most=2**17 // block), block, 4, width <= block)
    if not adjacent:  # neighbouring rows are the neighbours in memory
        return RowTiling(64, 32, 4, width <= 32)
    widest = 16 * 32 * held
    if width > widest:
        return RowTiling(1, widest // 2, 16, False)
    block = power_of_two(width, least=32)
    elements = max(block, 2048)
    return RowTiling(elements // block, block, max(4, elements // (32 * held)), True)


class Rows:
    """Tensors of one shape, cut along `axes` adjacent axes that start at `dim`."""

    def __init__(self, dim: int, axes: int, **specs: Spec | None) -> None:
        present = {name: spec for name, spec in specs.items() if spec}
        shape = next(iter(present.values())).shape
        rank = max(len(shape), 1)
        if not -rank <= dim < rank or axes < 1 or dim % rank + axes > rank:
            raise IndexError(f"a tensor of shape {shape} has no {axes} axes from dimension {dim}")
        first, last = dim % rank, dim % rank + axes
        self.width = math.prod(shape[first:last])
        self.count = math.prod(shape[:first] + shape[last:])
        self.buffers = {name: Buffer.of(spec) for name, spec in specs.items()}
        self.views: dict[str, Any] = dict.fromkeys(specs)
        self.wide = needs_64_bits(*present.values())
        outer = [spec.strides[:first] + spec.strides[last:] for spec in present.values()]
        sizes, row_strides = collapse(shape[:first] + shape[last:], *outer)
        for (name, spec), strides in zip(present.items(), row_strides, strict=True):
            if spec.shape != shape:
                raise ValueError(f"{name} must have shape {shape}, not {spec.shape}")
            along, (steps,) = collapse(shape[first:last], spec.strides[first:last])
            if len(along) > 1 and spec.numel:
                raise ValueError(f"the reduced axes of {name} must be contiguous with one another")
            self.views[name] = self.buffers[name], strides, steps[0]
        self.adjacent = self.count == 1 or any(
            view and view[2] == 1 for view in self.views.values()
        )
        count = Varying(self.count) if self.adjacent else self.count
        self.shape = (Varying(sizes[0]), *sizes[1:]), count, self.width

    def tiling(self, machine: Machine, held: int) -> RowTiling:
        return row_tiling(machine, self.count, self.width, adjacent=self.adjacent, held=held)

    def tiles(self, tiling: RowTiling) -> int:
        return ceil_div(self.count, tiling.rows)

    def arguments(self, tiling: RowTiling) -> dict[str, Any]:
        """The views by name, with `shape`, ROWS, BLOCK, WHOLE and the launch options."""
        constants = {"ROWS": tiling.rows, "BLOCK": tiling.block, "WHOLE": tiling.whole}
        options = {"num_warps": tiling.warps, "wide": self.wide}
        return {**self.views, "shape": self.shape, **constants, **options}
