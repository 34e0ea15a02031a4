"""Each program walks the keys, or one split of them, for a tile of queries."""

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
    store_rows,
    visible_keys,
)


@triton.jit
def attention_forward(
    out: tl.tuple, q: tl.tuple, k: tl.tuple, v: tl.tuple, mask: tl.tuple, partial: tl.tuple,
    shape: tl.tuple, ragged: tl.tuple, slots: tl.tensor, splits: tl.tensor,
    keys_per_split: tl.tensor, prescale: tl.tensor, rate: tl.tensor, unseen: tl.tensor,
    CAUSAL: tl.constexpr, GROUP: tl.constexpr, PRECISION: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """With several splits it fills `partial`, which is (sums, peaks, totals), instead of `out`."""
    part = tl.program_id(0) // slots
    unit = part // splits
    slot = slots - 1 - tl.program_id(0) % slots  # causal tiles with the most work start first
    tile, queries, keys = locate(slot, shape, ragged, 0, GROUP, BLOCK_M)
    rows = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    row_count = queries[1] * GROUP
    query = load_rows(select(q, shape, unit, queries, GROUP), rows, GROUP, WIDTH)
    k_head, v_head = select(k, shape, unit, keys, 1), select(v, shape, unit, keys, 1)
    mask_head = None
    if mask is not None:
        mask_head = select_mask(mask, shape, unit, queries, GROUP)

    whole, end = visible_keys(tile, row_count, keys[1], CAUSAL, GROUP, BLOCK_M, BLOCK_N)
    low = part % splits * keys_per_split
    if partial is not None:
        end = tl.minimum(end, low + keys_per_split)
    peak = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    summed = tl.zeros((BLOCK_M, WIDTH), tl.float32)
    # Tiles off the edges get a loop without checks, unless memory traffic would hide the saving.
    for EDGE in tl.static_range(0 if mask is None and partial is None else 1, 2):
        high = end if EDGE else whole
        for start in range(low, high, BLOCK_N):
            columns = tl.multiple_of(start, BLOCK_N) + tl.arange(0, BLOCK_N)
            key = load_rows(k_head, columns, 1, WIDTH)
            scores = score(
                tl.dot(query, key.T, input_precision=PRECISION), prescale, mask_head,
                rows[:, None], columns[None, :], keys[1], EDGE, CAUSAL, GROUP,
            )  # fmt: skip
            peak, total, weights, decay = fold(peak, total, scores, rate)
            value = load_rows(v_head, columns, 1, WIDTH)
            summed *= decay[:, None]
            summed = tl.dot(weights.to(value.dtype), value, summed, input_precision=PRECISION)
        low = high

    if partial is None:
        result = summed * inverse(total, unseen)[:, None]
        store_rows(select(out, shape, unit, queries, GROUP), rows, result, GROUP)
    else:
        index, present = part * row_count + rows, rows < row_count
        cells = partial[0] + index[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
        tl.store(cells, summed, present[:, None])
        tl.store(partial[1] + index, peak, present)
        tl.store(partial[2] + index, total, present)


@triton.jit
def attention_merge_splits(
    out: tl.tuple, partial: tl.tuple, shape: tl.tuple, splits: tl.tensor, rate: tl.tensor,
    unseen: tl.tensor, GROUP: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    row_count = shape[2] * GROUP
    unit, row = tl.program_id(0) // row_count, tl.program_id(0) % row_count
    present = tl.arange(0, SPLITS) < splits
    index = (unit * splits + tl.arange(0, SPLITS)) * row_count + row
    peaks = tl.load(partial[1] + index, present, other=float("-inf"))
    shares = tl.exp2((peaks - finite_or_zero(tl.max(peaks, 0))) * rate)
    shares *= inverse(tl.sum(shares * tl.load(partial[2] + index, present, other=0.0), 0), unseen)
    cells = partial[0] + index[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    sums = tl.load(cells, present[:, None], other=0.0)
    result = tl.sum(sums * shares[:, None], 0, keep_dims=True)
    store_rows(select(out, shape, unit, (0, shape[2]), GROUP), row + tl.arange(0, 1), result, GROUP)
