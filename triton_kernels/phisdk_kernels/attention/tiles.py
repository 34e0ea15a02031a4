"""Addressing and scoring that the attention kernels share.

The GROUP query heads that share a key head are interleaved into one run of rows, so that a tile
of keys is read once for all of them: row r is query r // GROUP of head r % GROUP.

A view is (pointer, batch strides, head stride, row stride, column stride, columns), and `select`
narrows it to a head: (pointer, head stride, row stride, column stride, columns, rows). A shape is
(batch sizes, key heads, queries, keys). `ragged` is (query offsets, key offsets, sequences).
"""

import triton
import triton.language as tl

from ..indexing import find_segment, offset_of
from ..softmax import finite_or_zero


@triton.jit
def _extent(offsets: tl.tensor, sequence: tl.tensor, total: tl.tensor) -> tl.tuple:
    """Clamped, so that bad offsets cannot reach outside the tensor."""
    first = tl.minimum(tl.maximum(tl.load(offsets + sequence), 0), total)
    last = tl.minimum(tl.maximum(tl.load(offsets + sequence + 1), first), total)
    return first.to(total.dtype), (last - first).to(total.dtype)


@triton.jit
def locate(
    slot: tl.tensor, shape: tl.tuple, ragged: tl.tuple, SIDE: tl.constexpr, PER_ITEM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A tile of queries (SIDE 0) or keys (1), and the (first, count) of its sequence's of each."""
    if ragged is None:
        tile, queries, keys = slot, (0, shape[2]), (0, shape[3])
    else:
        sequence, found = find_segment(slot, ragged[SIDE], ragged[2], PER_ITEM, BLOCK)
        tile = tl.minimum(tl.maximum(found, 0), slot).to(slot.dtype)
        queries = _extent(ragged[0], sequence, shape[2])
        keys = _extent(ragged[1], sequence, shape[3])
    return tile, queries, keys


@triton.jit
def select(
    view: tl.tuple, shape: tl.tuple, unit: tl.tensor, extent: tl.tuple, GROUP: tl.constexpr
) -> tl.tuple:
    """`unit` counts key heads through the batch."""
    start = view[0] + offset_of(unit // shape[1], shape[0], view[1])
    start += unit % shape[1] * GROUP * view[2] + extent[0] * view[3]
    return start, view[2], view[3], view[4], view[5], extent[1] * GROUP


@triton.jit
def select_mask(
    view: tl.tuple, shape: tl.tuple, unit: tl.tensor, extent: tl.tuple, GROUP: tl.constexpr
) -> tl.tuple:
    """A mask that a head's rows all share is (pointer, batch strides, head stride, column stride),
    and narrows to the first and last of those."""
    if len(view) == 4:
        head = select((view[0], view[1], view[2], 0, 0, 0), shape, unit, extent, GROUP)[0], view[3]
    else:
        head = select(view, shape, unit, extent, GROUP)
    return head


@triton.jit
def _cells(head: tl.tuple, rows: tl.tensor, columns: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    return head[0] + (rows % GROUP * head[1] + rows // GROUP * head[2] + columns * head[3])


@triton.jit
def load_cells(
    head: tl.tuple, rows: tl.tensor, columns: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    inside = (rows < head[5]) & (columns < head[4])
    return tl.load(_cells(head, rows, columns, GROUP), inside, other=0)


@triton.jit
def store_cells(
    head: tl.tuple, rows: tl.tensor, columns: tl.tensor, values: tl.tensor, GROUP: tl.constexpr
) -> None:
    inside = (rows < head[5]) & (columns < head[4])
    tl.store(_cells(head, rows, columns, GROUP), values.to(head[0].dtype.element_ty), inside)


@triton.jit
def load_rows(
    head: tl.tuple, rows: tl.tensor, GROUP: tl.constexpr, WIDTH: tl.constexpr, first: tl.tensor = 0
) -> tl.tensor:
    return load_cells(head, rows[:, None], first + tl.arange(0, WIDTH)[None, :], GROUP)


@triton.jit
def store_rows(
    head: tl.tuple, rows: tl.tensor, values: tl.tensor, GROUP: tl.constexpr, first: tl.tensor = 0
) -> None:
    store_cells(head, rows[:, None], first + tl.arange(0, values.shape[1])[None, :], values, GROUP)


@triton.jit
def visible_keys(
    tile: tl.tensor, rows: tl.tensor, keys: tl.tensor, CAUSAL: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For a tile of queries: the end of the key tiles that all see whole, and of those any sees."""
    whole = tl.where(tile * BLOCK_M < rows, keys, 0)
    end = whole
    if CAUSAL:
        whole = tl.minimum(whole, tile * BLOCK_M // GROUP + 1)
        end = tl.minimum(end, (tile * BLOCK_M + BLOCK_M - 1) // GROUP + 1)
    return whole // BLOCK_N * BLOCK_N, end


@triton.jit
def score(
    products: tl.tensor, prescale: tl.tensor, mask: tl.tuple, rows: tl.tensor, keys: tl.tensor,
    key_count: tl.tensor, EDGE: tl.constexpr, CAUSAL: tl.constexpr, GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`rows` and `keys` broadcast to the tile, which may lie either way round."""
    scores = products
    if prescale is not None:
        scores *= prescale
    if mask is not None:
        if len(mask) == 2:
            given = tl.load(mask[0] + keys * mask[1], keys < key_count, other=0)
        else:
            given = load_cells(mask, rows, keys, GROUP)
        if given.dtype.is_floating():
            scores += given.to(tl.float32)
        else:
            scores = tl.where(given != 0, scores, float("-inf"))
    if EDGE:
        seen = keys < key_count
        if CAUSAL:
            seen = seen & (keys <= rows // GROUP)
        scores = tl.where(seen, scores, float("-inf"))
    return scores


@triton.jit
def fold(peak: tl.tensor, total: tl.tensor, scores: tl.tensor, rate: tl.tensor) -> tl.tuple:
    """A step of the running softmax: the new peak and total, the tile's unnormalised weights, and
    the factor by which all earlier weights shrink. A weight is 2 ** ((score - peak) * rate)."""
    higher = tl.maximum(peak, tl.max(scores, 1))
    shift = finite_or_zero(higher)
    weights = tl.exp2((scores - shift[:, None]) * rate)
    decay = tl.exp2((peak - shift) * rate)
    return higher, total * decay + tl.sum(weights, 1), weights, decay


@triton.jit
def inverse(total: tl.tensor, unseen: tl.tensor) -> tl.tensor:
    """`unseen` is for a query that sees no key: 0 makes it attend to nothing."""
    return tl.where(total == 0.0, unseen, 1.0 / total)
