"""out = ending(a @ b). An operand is (pointer, batch strides, row stride, column stride)."""

import triton
import triton.language as tl

from ..epilogue import finish
from ..indexing import grouped_tile, offset_of


@triton.jit
def store_partial(
    partial: tl.tensor, tile: tl.tensor, part: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    m: tl.tensor, n: tl.tensor,
) -> None:  # fmt: skip
    cells = partial + (part.to(tl.int64) * m + rows[:, None]) * n + columns[None, :]
    tl.store(cells, tile, (rows < m)[:, None] & (columns < n)[None, :])


@triton.jit
def _finish_in_halves(
    tile: tl.tensor, ending: tl.tuple, batch: tl.tensor, rows: tl.tensor, first_column: tl.tensor,
    ACTIVATION: tl.constexpr, FUNCTION: tl.constexpr,
) -> None:  # fmt: skip
    """Half a tile at a time needs half the registers and shared memory."""
    HALF: tl.constexpr = tile.shape[1] // 2
    left, right = tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, HALF)), (0, 2, 1)))
    columns = first_column + tl.arange(0, HALF)
    finish(left, ending, batch, rows, columns, ACTIVATION, FUNCTION)
    finish(right, ending, batch, rows, columns + HALF, ACTIVATION, FUNCTION)


@triton.jit
def matmul_tiled(
    a: tl.tuple, b: tl.tuple, partial: tl.tensor, sizes: tl.tuple, m: tl.tensor, n: tl.tensor,
    k: tl.tensor, splits: tl.tensor, k_per_split: tl.tensor, ending: tl.tuple,
    ACTIVATION: tl.constexpr, FUNCTION: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of one split of k. With several splits, `matmul_sum_splits` ends the work."""
    tiles_m, tiles_n = tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    part = tl.program_id(0) // (tiles_m * tiles_n)
    tile_m, tile_n = grouped_tile(tl.program_id(0) % (tiles_m * tiles_n), tiles_m, tiles_n)
    batch = part // splits
    first = part % splits * k_per_split
    length = tl.minimum(k - first, k_per_split)
    rows = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    depth = tl.arange(0, BLOCK_K)

    a_start = a[0] + offset_of(batch, sizes, a[1]) + first * a[3]
    b_start = b[0] + offset_of(batch, sizes, b[1]) + first * b[2]
    a_cells = rows[:, None] * a[2] + depth[None, :] * a[3]
    b_cells = depth[:, None] * b[2] + columns[None, :] * b[3]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for done in range(0, length, BLOCK_K):
        a_inside, b_inside = (rows < m)[:, None], (columns < n)[None, :]
        if not EVEN_K:
            a_inside = a_inside & (depth < length - done)[None, :]
            b_inside = b_inside & (depth < length - done)[:, None]
        a_tile = tl.load(a_start + a_cells, a_inside, other=0.0)
        b_tile = tl.load(b_start + b_cells, b_inside, other=0.0)
        total = tl.dot(a_tile, b_tile, total, input_precision=PRECISION)
        a_start += BLOCK_K * a[3]
        b_start += BLOCK_K * b[2]

    if partial is not None:
        store_partial(partial, total, part, rows, columns, m, n)
    elif BLOCK_N == 256:
        _finish_in_halves(total, ending, batch, rows, tile_n * BLOCK_N, ACTIVATION, FUNCTION)
    else:
        finish(total, ending, batch, rows, columns, ACTIVATION, FUNCTION)


@triton.jit
def matmul_persistent(
    a: tl.tensor, b: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor, ending: tl.tuple,
    ACTIVATION: tl.constexpr, FUNCTION: tl.constexpr, A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr, PROGRAMS: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """For Hopper: `a` and `b` are descriptors, and each multiprocessor loops over tiles. The
    flattened loop fetches the next tile's operands while this one is being stored."""
    tiles_m, tiles_n = tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    # A second counter, since a value shared by a tile's start and end stops the pipelining.
    stored = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, PROGRAMS, flatten=True):
        tile_m, tile_n = grouped_tile(tile, tiles_m, tiles_n)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(k, BLOCK_K)):
            if A_TRANSPOSED:
                a_tile = a.load([step * BLOCK_K, tile_m * BLOCK_M]).T
            else:
                a_tile = a.load([tile_m * BLOCK_M, step * BLOCK_K])
            if B_TRANSPOSED:
                b_tile = b.load([tile_n * BLOCK_N, step * BLOCK_K]).T
            else:
                b_tile = b.load([step * BLOCK_K, tile_n * BLOCK_N])
            total = tl.dot(a_tile, b_tile, total)

        stored += PROGRAMS
        stored_m, stored_n = grouped_tile(stored, tiles_m, tiles_n)
        rows = stored_m * BLOCK_M + tl.arange(0, BLOCK_M)
        batch = tl.full((), 0, tl.int32)
        _finish_in_halves(total, ending, batch, rows, stored_n * BLOCK_N, ACTIVATION, FUNCTION)


@triton.jit
def matmul_vector(
    a: tl.tuple, b: tl.tuple, partial: tl.tensor, sizes: tl.tuple, m: tl.tensor, n: tl.tensor,
    k: tl.tensor, splits: tl.tensor, k_per_split: tl.tensor, ending: tl.tuple,
    ACTIVATION: tl.constexpr, FUNCTION: tl.constexpr, TOTAL: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One row of `a` against BLOCK_N columns, without tensor cores: decoding is bound by reading
    `b`. It also serves the dtypes that tl.dot lacks."""
    tiles_n = tl.cdiv(n, BLOCK_N)
    columns = tl.program_id(0) % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N)
    row = tl.program_id(0) // tiles_n % m
    part = tl.program_id(0) // tiles_n // m
    batch = part // splits
    first = part % splits * k_per_split
    length = tl.minimum(k - first, k_per_split)
    depth = tl.arange(0, BLOCK_K)[None, :]

    a_start = a[0] + offset_of(batch, sizes, a[1]) + row * a[2] + first * a[3]
    b_start = b[0] + offset_of(batch, sizes, b[1]) + first * b[2]
    a_cells = depth * a[3]
    b_cells = columns[:, None] * b[3] + depth * b[2]
    products = tl.zeros((BLOCK_N, BLOCK_K), TOTAL)
    for done in range(0, length, BLOCK_K):
        inside = depth < length - done
        b_tile = tl.load(b_start + b_cells, inside & (columns < n)[:, None], other=0)
        products += tl.load(a_start + a_cells, inside, other=0).to(TOTAL) * b_tile.to(TOTAL)
        a_start += BLOCK_K * a[3]
        b_start += BLOCK_K * b[2]

    total = tl.sum(products, 1)[None, :]
    rows = row + tl.arange(0, 1)
    if partial is None:
        finish(total, ending, batch, rows, columns, ACTIVATION, FUNCTION)
    else:
        store_partial(partial, total, part, rows, columns, m, n)


@triton.jit
def matmul_sum_splits(
    partial: tl.tensor, m: tl.tensor, n: tl.tensor, splits: tl.tensor, ending: tl.tuple,
    ACTIVATION: tl.constexpr, FUNCTION: tl.constexpr, SPLITS: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Adds in a fixed order, so results repeat exactly, which atomics would not give."""
    tiles_n = tl.cdiv(n, BLOCK_N)
    columns = tl.program_id(0) % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N)
    row = tl.program_id(0) // tiles_n % m
    batch = tl.program_id(0) // tiles_n // m
    split = tl.arange(0, SPLITS)[:, None]
    cells = partial + ((batch.to(tl.int64) * splits + split) * m + row) * n + columns[None, :]
    parts = tl.load(cells, (split < splits) & (columns < n)[None, :], other=0)
    rows = row + tl.arange(0, 1)
    finish(tl.sum(parts, 0)[None, :], ending, batch, rows, columns, ACTIVATION, FUNCTION)
