"""With p the probabilities and d = sum(dout * out) a row: dscores = p * (dout @ v.T - d).

The queries' kernel runs the softmax again and leaves (peak, 1 / total, d) a row for the keys'. So
forward saves nothing, nothing is added atomically, and a row masked by a huge negative number,
whose log-sum-exp would round away its total, still gets the right gradient.

A program sums PART columns of a gradient, chosen by the grid's second axis: the registers do not
hold all of a wide head.
"""

import triton
import triton.language as tl

from ..softmax import finite_or_zero
from .tiles import (
    fold,
    inverse,
    load_rows,
    locate,
    score,
    select,
    select_mask,
    store_cells,
    store_rows,
    visible_keys,
)


@triton.jit
def _first_statistic(
    shape: tl.tuple, unit: tl.tensor, queries: tl.tuple, GROUP: tl.constexpr
) -> tl.tensor:
    return (unit.to(tl.int64) * shape[2] + queries[0]) * GROUP


@triton.jit
def attention_backward_queries(
    dq: tl.tuple, dout: tl.tuple, q: tl.tuple, k: tl.tuple, v: tl.tuple, out: tl.tuple,
    mask: tl.tuple, statistics: tl.tuple, shape: tl.tuple, ragged: tl.tuple, slots: tl.tensor,
    prescale: tl.tensor, rate: tl.tensor, scale: tl.tensor, CAUSAL: tl.constexpr,
    GROUP: tl.constexpr, PRECISION: tl.constexpr, WIDTH: tl.constexpr, PART: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    unit, part = tl.program_id(0) // slots, tl.program_id(1) * PART
    slot = slots - 1 - tl.program_id(0) % slots
    tile, queries, keys = locate(slot, shape, ragged, 0, GROUP, BLOCK_M)
    rows = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    row_count = queries[1] * GROUP
    query = load_rows(select(q, shape, unit, queries, GROUP), rows, GROUP, WIDTH)
    upstream = load_rows(select(dout, shape, unit, queries, GROUP), rows, GROUP, WIDTH)
    result = load_rows(select(out, shape, unit, queries, GROUP), rows, GROUP, WIDTH)
    delta = tl.sum(upstream.to(tl.float32) * result.to(tl.float32), 1)
    k_head, v_head = select(k, shape, unit, keys, 1), select(v, shape, unit, keys, 1)
    mask_head = None
    if mask is not None:
        mask_head = select_mask(mask, shape, unit, queries, GROUP)

    _, end = visible_keys(tile, row_count, keys[1], CAUSAL, GROUP, BLOCK_M, BLOCK_N)
    peak = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    gradient = tl.zeros((BLOCK_M, PART), tl.float32)
    for start in range(0, end, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        key, value = load_rows(k_head, columns, 1, WIDTH), load_rows(v_head, columns, 1, WIDTH)
        scores = score(
            tl.dot(query, key.T, input_precision=PRECISION), prescale, mask_head,
            rows[:, None], columns[None, :], keys[1], True, CAUSAL, GROUP,
        )  # fmt: skip
        peak, total, weights, decay = fold(peak, total, scores, rate)
        dscores = weights * (tl.dot(upstream, value.T, input_precision=PRECISION) - delta[:, None])
        gradient *= decay[:, None]
        if PART < WIDTH:
            key = load_rows(k_head, columns, 1, PART, part)
        gradient = tl.dot(dscores.to(key.dtype), key, gradient, input_precision=PRECISION)

    share = inverse(total, 0.0)
    gradient *= (share * scale)[:, None]
    store_rows(select(dq, shape, unit, queries, GROUP), rows, gradient, GROUP, part)
    index = _first_statistic(shape, unit, queries, GROUP) + rows
    tl.store(statistics[0] + index, finite_or_zero(peak), rows < row_count)
    tl.store(statistics[1] + index, share, rows < row_count)
    tl.store(statistics[2] + index, delta, rows < row_count)


@triton.jit
def attention_backward_keys(
    dk: tl.tuple, dv: tl.tuple, dmask: tl.tuple, dout: tl.tuple, q: tl.tuple, k: tl.tuple,
    v: tl.tuple, mask: tl.tuple, statistics: tl.tuple, shape: tl.tuple, ragged: tl.tuple,
    slots: tl.tensor, prescale: tl.tensor, rate: tl.tensor, scale: tl.tensor, CAUSAL: tl.constexpr,
    GROUP: tl.constexpr, PRECISION: tl.constexpr, WIDTH: tl.constexpr, PART: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """BLOCK_M keys against BLOCK_N queries at a time: the scores are transposed here."""
    unit, part = tl.program_id(0) // slots, tl.program_id(1) * PART
    tile, queries, keys = locate(tl.program_id(0) % slots, shape, ragged, 1, 1, BLOCK_M)
    columns = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    row_count = queries[1] * GROUP
    key = load_rows(select(k, shape, unit, keys, 1), columns, 1, WIDTH)
    value = load_rows(select(v, shape, unit, keys, 1), columns, 1, WIDTH)
    q_head = select(q, shape, unit, queries, GROUP)
    dout_head = select(dout, shape, unit, queries, GROUP)
    mask_head = None
    if mask is not None:
        mask_head = select_mask(mask, shape, unit, queries, GROUP)
    first = _first_statistic(shape, unit, queries, GROUP)

    low = tile * 0
    if CAUSAL and dmask is None:
        low = tile * BLOCK_M * GROUP
    k_gradient = tl.zeros((BLOCK_M, PART), tl.float32)
    v_gradient = tl.zeros((BLOCK_M, PART), tl.float32)
    for start in range(low, tl.where(tile * BLOCK_M < keys[1], row_count, 0), BLOCK_N):
        rows = start + tl.arange(0, BLOCK_N)
        query = load_rows(q_head, rows, GROUP, WIDTH)
        upstream = load_rows(dout_head, rows, GROUP, WIDTH)
        shift = tl.load(statistics[0] + first + rows, rows < row_count, other=0.0)
        share = tl.load(statistics[1] + first + rows, rows < row_count, other=0.0)
        delta = tl.load(statistics[2] + first + rows, rows < row_count, other=0.0)
        scores = score(
            tl.dot(key, query.T, input_precision=PRECISION), prescale, mask_head,
            rows[None, :], columns[:, None], keys[1], CAUSAL, CAUSAL, GROUP,
        )  # fmt: skip
        weights = tl.exp2((scores - shift[None, :]) * rate) * share[None, :]
        dscores = weights * (tl.dot(value, upstream.T, input_precision=PRECISION) - delta[None, :])
        if PART < WIDTH:
            query = load_rows(q_head, rows, GROUP, PART, part)
            upstream = load_rows(dout_head, rows, GROUP, PART, part)
        v_gradient = tl.dot(weights.to(key.dtype), upstream, v_gradient, input_precision=PRECISION)
        k_gradient = tl.dot(dscores.to(key.dtype), query, k_gradient, input_precision=PRECISION)
        if dmask is not None:
            dmask_head = select_mask(dmask, shape, unit, queries, GROUP)
            store_cells(dmask_head, rows[None, :], columns[:, None], dscores, GROUP)

    store_rows(select(dk, shape, unit, keys, 1), columns, k_gradient * scale, 1, part)
    store_rows(select(dv, shape, unit, keys, 1), columns, v_gradient, 1, part)
