"""Softmax and log-softmax along any axis, at any width."""

import triton
import triton.language as tl

from .launch import Call, Machine, Plan, Spec, cached_plan
from .launch.spec import require_floats
from .rows import Rows, load_tile, row_span, store_tile


@triton.jit
def finite_or_zero(peak: tl.tensor) -> tl.tensor:
    """What to subtract before exp: a row of -inf so far must not become NaN."""
    return tl.where(peak == float("-inf"), 0.0, peak)


@triton.jit
def fold_tile(peak: tl.tensor, total: tl.tensor, values: tl.tensor) -> tl.tuple:
    """Add a tile to each row's running maximum, and its sum of exponentials relative to that."""
    higher = tl.maximum(peak, tl.max(values, 1, keep_dims=True))
    shift = finite_or_zero(higher)
    return higher, total * tl.exp(peak - shift) + tl.sum(tl.exp(values - shift), 1, keep_dims=True)


@triton.jit
def _normalize(
    shifted: tl.tensor, total: tl.tensor, LOG: tl.constexpr, SAFE: tl.constexpr
) -> tl.tensor:
    if SAFE:
        total = tl.where(total == 0.0, 1.0, total)
    return shifted - tl.log(total) if LOG else tl.exp(shifted) * (1.0 / total)


@triton.jit
def softmax_forward(
    out: tl.tuple, x: tl.tuple, shape: tl.tuple, LOG: tl.constexpr, SAFE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr,
) -> None:  # fmt: skip
    span = row_span(shape, tl.program_id(0), ROWS)
    columns = tl.arange(0, BLOCK)
    if WHOLE:
        values = load_tile(x, span, columns, float("-inf"))
        shifted = values - finite_or_zero(tl.max(values, 1, keep_dims=True))
        total = tl.sum(tl.exp(shifted), 1, keep_dims=True)
        store_tile(out, span, columns, _normalize(shifted, total, LOG, SAFE))
    else:
        peak = tl.full((ROWS, 1), float("-inf"), tl.float32)
        total = tl.zeros((ROWS, 1), tl.float32)
        for start in range(0, shape[2], BLOCK):
            values = load_tile(x, span, start + columns, float("-inf"), "evict_last")
            peak, total = fold_tile(peak, total, values)
        for start in range(0, shape[2], BLOCK):
            shifted = load_tile(x, span, start + columns, 0.0, "evict_first") - finite_or_zero(peak)
            store_tile(out, span, start + columns, _normalize(shifted, total, LOG, SAFE))


@triton.jit
def _gradient(y: tl.tensor, dy: tl.tensor, total: tl.tensor, LOG: tl.constexpr) -> tl.tensor:
    return dy - tl.exp(y) * total if LOG else y * (dy - total)


@triton.jit
def softmax_backward(
    dx: tl.tuple, dy: tl.tuple, y: tl.tuple, shape: tl.tuple, LOG: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, WHOLE: tl.constexpr,
) -> None:  # fmt: skip
    span = row_span(shape, tl.program_id(0), ROWS)
    columns = tl.arange(0, BLOCK)
    if WHOLE:
        result, upstream = load_tile(y, span, columns, 0.0), load_tile(dy, span, columns, 0.0)
        total = tl.sum(upstream if LOG else upstream * result, 1, keep_dims=True)
        store_tile(dx, span, columns, _gradient(result, upstream, total, LOG))
    else:
        terms = tl.zeros((ROWS, BLOCK), tl.float32)
        for start in range(0, shape[2], BLOCK):
            term = load_tile(dy, span, start + columns, 0.0, "evict_last")
            if not LOG:
                term *= load_tile(y, span, start + columns, 0.0, "evict_last")
            terms += term
        total = tl.sum(terms, 1, keep_dims=True)
        for start in range(0, shape[2], BLOCK):
            result = load_tile(y, span, start + columns, 0.0, "evict_first")
            upstream = load_tile(dy, span, start + columns, 0.0, "evict_first")
            store_tile(dx, span, start + columns, _gradient(result, upstream, total, LOG))


@cached_plan
def plan_softmax(
    machine: Machine, out: Spec, x: Spec, *, dim: int = -1, log: bool = False, safe: bool = False
) -> Plan:
    """`run(out, x)`. A row of -inf gives NaN, as in torch; with `safe` its probabilities are 0."""
    require_floats(out=out, x=x)
    rows = Rows(dim, 1, out=out, x=x)
    tiling = rows.tiling(machine, held=32)
    programs = rows.tiles(tiling) if x.numel else 0
    call = Call(softmax_forward, programs, LOG=log, SAFE=safe, **rows.arguments(tiling))
    return Plan(machine, list(rows.buffers.values()), [call])


@cached_plan
def plan_softmax_backward(
    machine: Machine, dx: Spec, dy: Spec, y: Spec, *, dim: int = -1, log: bool = False
) -> Plan:
    """`run(dx, dy, y)`, where `y` is the forward result."""
    require_floats(dx=dx, dy=dy, y=y)
    rows = Rows(dim, 1, dx=dx, dy=dy, y=y)
    tiling = rows.tiling(machine, held=16)
    programs = rows.tiles(tiling) if y.numel else 0
    call = Call(softmax_backward, programs, LOG=log, **rows.arguments(tiling))
    return Plan(machine, list(rows.buffers.values()), [call])
