"""With n the normalised input and g = dy * weight: dx = rstd * (g - mean(g) - n * mean(g * n)).

Each program sums the parameters' gradients over its own rows, and a last kernel adds those sums
in a fixed order.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ..launch import Buffer, Call, Machine, Plan, Scratch, Spec, Varying, cached_plan
from ..launch.spec import ceil_div, power_of_two, require_dense, require_floats
from ..rows import Rows, RowTiling, inside, load_per_row, load_tile, row_span, store_tile
from .forward import load_per_column

_COLUMN_TILING = RowTiling(16, 128, 4, False)


@triton.jit
def _load_terms(
    dy: tl.tuple, x: tl.tuple, weight: tl.tensor, means: tl.tensor, rstds: tl.tensor,
    span: tl.tuple, columns: tl.tensor,
) -> tl.tuple:  # fmt: skip
    upstream = load_tile(dy, span, columns, 0.0)
    normal = load_tile(x, span, columns, 0.0)
    if means is not None:
        normal -= load_per_row(means, span).to(tl.float32)
    normal = tl.where(inside(span, columns), normal * load_per_row(rstds, span).to(tl.float32), 0.0)
    scaled = upstream
    if weight is not None:
        scaled = upstream * load_per_column(weight, columns, span[3])
    return upstream, normal, scaled


@triton.jit
def _store_dx(
    dx: tl.tuple, dsummed: tl.tuple, means: tl.tensor, rstds: tl.tensor, span: tl.tuple,
    columns: tl.tensor, normal: tl.tensor, scaled: tl.tensor, along: tl.tensor, total: tl.tensor,
) -> None:  # fmt: skip
    correction = normal * along
    if means is not None:
        correction += total
    gradient = (scaled - correction * (1.0 / span[3])) * load_per_row(rstds, span).to(tl.float32)
    if dsummed is not None:
        gradient += load_tile(dsummed, span, columns, 0.0)
    store_tile(dx, span, columns, gradient)


@triton.jit
def _store_sums(
    sums: tl.tensor, part: tl.tensor, columns: tl.tensor, width: tl.tensor, terms: tl.tensor
) -> None:
    if sums is not None:
        tl.store(sums + part.to(tl.int64) * width + columns, tl.sum(terms, 0), columns < width)


@triton.jit
def norm_backward_rows(
    dx: tl.tuple, dy: tl.tuple, x: tl.tuple, dsummed: tl.tuple, weight: tl.tensor, means: tl.tensor,
    rstds: tl.tensor, weight_sums: tl.tensor, bias_sums: tl.tensor, shape: tl.tuple,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr,
) -> None:  # fmt: skip
    """All gradients from one reading of `x` and `dy`. Without WHOLE, the grid's first axis runs
    over columns and there is no `dx`."""
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    weight_terms = tl.zeros((ROWS, BLOCK), tl.float32)
    bias_terms = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range(tl.program_id(1), tl.cdiv(shape[1], ROWS), tl.num_programs(1)):
        span = row_span(shape, tile, ROWS)
        upstream, normal, scaled = _load_terms(dy, x, weight, means, rstds, span, columns)
        weight_terms += upstream * normal
        bias_terms += upstream
        if WHOLE and dx is not None:
            along = tl.sum(scaled * normal, 1, keep_dims=True)
            total = tl.sum(scaled, 1, keep_dims=True)
            _store_dx(dx, dsummed, means, rstds, span, columns, normal, scaled, along, total)
    _store_sums(weight_sums, tl.program_id(1), columns, shape[2], weight_terms)
    _store_sums(bias_sums, tl.program_id(1), columns, shape[2], bias_terms)


@triton.jit
def norm_backward_wide(
    dx: tl.tuple, dy: tl.tuple, x: tl.tuple, dsummed: tl.tuple, weight: tl.tensor, means: tl.tensor,
    rstds: tl.tensor, shape: tl.tuple, ROWS: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr,
) -> None:  # fmt: skip
    span = row_span(shape, tl.program_id(0), ROWS)
    block = tl.arange(0, BLOCK)
    along_terms = tl.zeros((ROWS, BLOCK), tl.float32)
    total_terms = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, shape[2], BLOCK):
        _, normal, scaled = _load_terms(dy, x, weight, means, rstds, span, start + block)
        along_terms += scaled * normal
        total_terms += scaled
    along, total = tl.sum(along_terms, 1, keep_dims=True), tl.sum(total_terms, 1, keep_dims=True)
    for start in range(0, shape[2], BLOCK):
        _, normal, scaled = _load_terms(dy, x, weight, means, rstds, span, start + block)
        _store_dx(dx, dsummed, means, rstds, span, start + block, normal, scaled, along, total)


@triton.jit
def _add_parts(
    out: tl.tensor, sums: tl.tensor, parts: tl.tensor, width: tl.tensor, PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    if out is not None:
        columns = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        terms = tl.zeros((PARTS, BLOCK), tl.float32)
        for first in range(0, parts, PARTS):
            part = first + tl.arange(0, PARTS)[:, None]
            present = (part < parts) & (columns < width)[None, :]
            terms += tl.load(
                sums + part.to(tl.int64) * width + columns[None, :], present, other=0.0
            )
        tl.store(out + columns, tl.sum(terms, 0).to(out.dtype.element_ty), columns < width)


@triton.jit
def norm_sum_parts(
    dweight: tl.tensor, dbias: tl.tensor, weight_sums: tl.tensor, bias_sums: tl.tensor,
    parts: tl.tensor, width: tl.tensor, PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    _add_parts(dweight, weight_sums, parts, width, PARTS, BLOCK)
    _add_parts(dbias, bias_sums, parts, width, PARTS, BLOCK)


@cached_plan
def plan_norm_backward(
    machine: Machine,
    dx: Spec | None,
    dweight: Spec | None,
    dbias: Spec | None,
    dy: Spec,
    x: Spec,
    weight: Spec | None,
    mean: Spec | None,
    rstd: Spec,
    dsummed: Spec | None = None,
    *,
    axes: int = 1,
) -> Plan:
    """`run(dx, dweight, dbias, dy, x, weight, mean, rstd, dsummed)`; RMS norm without `mean`.

    After a fused residual, `x` is the sum, `dsummed` its gradient, and `dx` serves both addends.
    """
    require_floats(dx=dx, dweight=dweight, dbias=dbias, dy=dy, x=x, weight=weight, dsummed=dsummed)
    rows = Rows(-axes, axes, dx=dx, dy=dy, x=x, dsummed=dsummed)
    width = rows.width
    require_dense(width, weight=weight, dweight=dweight, dbias=dbias)
    require_dense(rows.count, mean=mean, rstd=rstd)
    results = Buffer.of(dweight), Buffer.of(dbias)
    saved: dict[str, Any] = {"weight": Buffer.of(weight)}
    saved |= {"means": Buffer.of(mean), "rstds": Buffer.of(rstd)}
    tiling = rows.tiling(machine, held=16)
    calls = []
    if not tiling.whole:
        programs = rows.tiles(tiling) if dx else 0
        calls.append(Call(norm_backward_wide, programs, **saved, **rows.arguments(tiling)))
        tiling = tiling if machine.wants_large_tiles else _COLUMN_TILING

    across = ceil_div(width, tiling.block)
    resident = machine.processors * max(1, 16 // tiling.warps)
    parts = min(rows.tiles(tiling), ceil_div(resident, max(across, 1)))
    sums = [result and Scratch(torch.float32, parts * width) for result in results]
    if any(results) or (dx and tiling.whole):
        own = {"weight_sums": sums[0], "bias_sums": sums[1], **saved, **rows.arguments(tiling)}
        calls.append(Call(norm_backward_rows, (across, parts), **own))
    if any(results):
        depth, block = (
            (1, power_of_two(width, most=2**16)) if machine.wants_large_tiles else (128, 32)
        )
        grid = ceil_div(width, block)
        calls.append(
            Call(norm_sum_parts, grid, *results, *sums, Varying(parts), width, depth, block)
        )
    gradient, upstream, source, added = rows.buffers.values()
    return Plan(machine, (gradient, *results, upstream, source, *saved.values(), added), calls)
