"""Addressing that the kernel families share."""

import triton
import triton.language as tl


@triton.jit
def offset_of(index, sizes, strides):
    """Where the element with this row-major `index` lies. Always 64 bits wide."""
    offset = tl.full(index.shape, 0, tl.int64)
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        offset += (index % sizes[axis]).to(tl.int64) * strides[axis]
        index = index // sizes[axis]
    return offset + index.to(tl.int64) * strides[0]


@triton.jit
def grouped_tile(tile, tiles_m, tiles_n):
    """Walk eight rows of tiles at a time, so that programs running together share the L2 cache."""
    first = tile // (8 * tiles_n) * 8
    height = tl.minimum(tiles_m - first, 8)
    within = tile % (8 * tiles_n)
    return first + within % height, within // height
