"""loss = logsumexp(x) - (1 - smoothing) * x[target] - smoothing * mean(x), for each row.

Forward reads the logits once and keeps two numbers a row; backward recomputes the probabilities.
"""

import torch
import triton
import triton.language as tl

from .launch import Buffer, Call, Machine, Plan, Spec, Varying, cached_plan
from .launch.spec import ceil_div, require_dense, require_floats
from .rows import (
    Rows,
    RowTiling,
    inside,
    load_per_row,
    load_tile,
    row_span,
    store_per_row,
    store_tile,
)
from .softmax import finite_or_zero, fold_tile

_STREAMING = RowTiling(1, 4096, 8, False)


@triton.jit
def cross_entropy_forward(
    loss: tl.tensor, peaks: tl.tensor, totals: tl.tensor, fault: tl.tensor, code: tl.tensor,
    x: tl.tuple, targets: tl.tensor, shape: tl.tuple, ignored: tl.tensor, smoothing: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr,
) -> None:  # fmt: skip
    span = row_span(shape, tl.program_id(0), ROWS)
    target = load_per_row(targets, span).to(tl.int64)
    peak = tl.full((ROWS, 1), float("-inf"), tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    chosen = tl.zeros((ROWS, 1), tl.float32)
    for start in range(0, shape[2], BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = load_tile(x, span, columns, float("-inf"))
        peak, total = fold_tile(peak, total, values)
        terms = tl.where(columns[None, :] == target, values, 0.0)
        if smoothing is not None:
            terms = terms * (1.0 - smoothing) + values * (smoothing / shape[2])
        chosen += tl.sum(tl.where(inside(span, columns), terms, 0.0), 1, keep_dims=True)
    peak = finite_or_zero(peak)
    bad = (target != ignored) & ((target < 0) | (target >= shape[2]))
    result = tl.where(target == ignored, 0.0, (peak - chosen) + tl.log(total))
    store_per_row(loss, span, tl.where(bad, float("nan"), result))
    store_per_row(peaks, span, tl.where(total != total, total, peak))  # tl.max may drop a NaN
    store_per_row(totals, span, total)
    tl.store(fault + tl.zeros((ROWS, 1), tl.int32), code, bad & (span[1] < span[2])[:, None])


@triton.jit
def cross_entropy_backward(
    dx: tl.tuple, dloss: tl.tensor, peaks: tl.tensor, totals: tl.tensor, x: tl.tuple,
    targets: tl.tensor, shape: tl.tuple, ignored: tl.tensor, smoothing: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(shape[2], BLOCK)
    span = row_span(shape, tl.program_id(0) // across, ROWS)
    columns = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    target = load_per_row(targets, span).to(tl.int64)
    wanted = (columns[None, :] == target).to(tl.float32)
    if smoothing is not None:
        wanted = wanted * (1.0 - smoothing) + smoothing / shape[2]
    weights = tl.exp(load_tile(x, span, columns, 0.0) - load_per_row(peaks, span))
    gradient = weights * (1.0 / load_per_row(totals, span)) - wanted
    gradient *= load_per_row(dloss, span).to(tl.float32)
    store_tile(dx, span, columns, tl.where(target == ignored, 0.0, gradient))


def _validate(rows: Rows, target: Spec, smoothing: float, **statistics: Spec | None) -> None:
    require_dense(rows.count, target=target, **statistics)
    if target.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"targets must be int32 or int64 class indices, not {target.dtype}")
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label smoothing must be between 0 and 1, not {smoothing}")


def _tiling(machine: Machine, rows: Rows) -> RowTiling:
    """Nothing is read twice, so a long row gains nothing from a long tile."""
    tiling = rows.tiling(machine, held=16)
    return tiling if machine.wants_large_tiles or tiling.block < _STREAMING.block else _STREAMING


@cached_plan
def plan_cross_entropy(
    machine: Machine,
    loss: Spec,
    peak: Spec | None,
    total: Spec | None,
    logits: Spec,
    target: Spec,
    fault: Spec,
    *,
    dim: int = -1,
    ignore_index: int = -100,
    smoothing: float = 0.0,
    code: int = 1,
) -> Plan:
    """`run(loss, peak, total, logits, target, fault)`; backward needs float32 `peak` and `total`.

    A target out of range makes its loss NaN and stores `code` in `fault`, one integer.
    """
    require_floats(loss=loss, peak=peak, total=total, logits=logits)
    require_dense(1, fault=fault)
    rows = Rows(dim, 1, x=logits)
    _validate(rows, target, smoothing, loss=loss, peak=peak, total=total)
    results = [Buffer.of(spec) for spec in (loss, peak, total, fault)]
    tiling, targets = _tiling(machine, rows), Buffer.of(target)
    call = Call(
        cross_entropy_forward, rows.tiles(tiling), *results, Varying(code), targets=targets,
        ignored=ignore_index, smoothing=float(smoothing) or None, **rows.arguments(tiling),
    )  # fmt: skip
    return Plan(machine, (*results[:3], rows.buffers["x"], targets, results[3]), [call])


@cached_plan
def plan_cross_entropy_backward(
    machine: Machine,
    dlogits: Spec,
    dloss: Spec,
    peak: Spec,
    total: Spec,
    logits: Spec,
    target: Spec,
    *,
    dim: int = -1,
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> Plan:
    """`run(dlogits, dloss, peak, total, logits, target)`. `dlogits` may overwrite `logits`."""
    require_floats(dlogits=dlogits, dloss=dloss, peak=peak, total=total, logits=logits)
    rows = Rows(dim, 1, dx=dlogits, x=logits)
    _validate(rows, target, smoothing, dloss=dloss, peak=peak, total=total)
    dx, saved = rows.buffers["dx"], [Buffer.of(spec) for spec in (dloss, peak, total)]
    tiling, targets = _tiling(machine, rows), Buffer.of(target)
    call = Call(
        cross_entropy_backward, rows.tiles(tiling) * ceil_div(rows.width, tiling.block),
        dloss=saved[0], peaks=saved[1], totals=saved[2], targets=targets, ignored=ignore_index,
        smoothing=float(smoothing) or None, **rows.arguments(tiling),
    )  # fmt: skip
    return Plan(machine, (dx, *saved, rows.buffers["x"], targets), [call])
