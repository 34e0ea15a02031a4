"""Addressing that the kernel families share."""

import triton
import triton.language as tl


@triton.jit
def offset_of(index: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """Where the element with this row-major `index` lies. Always 64 bits wide."""
    offset = tl.full(index.shape, 0, tl.int64)
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        offset += (index % sizes[axis]).to(tl.int64) * strides[axis]
        index = index // sizes[axis]
    return offset + index.to(tl.int64) * strides[0]


@triton.jit
def grouped_tile(tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor) -> tl.tuple:
    """Walk eight rows of tiles at a time, so that programs running together share the L2 cache."""
    first = tile // (8 * tiles_n) * 8
    height = tl.minimum(tiles_m - first, 8)
    within = tile % (8 * tiles_n)
    return first + within % height, within // height


@triton.jit
def find_segment(
    slot: tl.tensor, starts: tl.tensor, count: tl.tensor, PER_ITEM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Which of `count` adjoining segments owns a tile slot, and which of its tiles that is.

    Segment s has items starts[s] to starts[s + 1], and its slots begin at the tile of its first
    item plus s. That leaves every segment enough, with `slot_count` known from the totals alone.
    """
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(starts + middle).to(tl.int64) * PER_ITEM // BLOCK + middle <= slot
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    first = tl.load(starts + low).to(tl.int64) * PER_ITEM // BLOCK + low
    return low, slot - first


def slot_count(items: int, segments: int, block: int) -> int:
    return items // block + segments if items and segments else 0
