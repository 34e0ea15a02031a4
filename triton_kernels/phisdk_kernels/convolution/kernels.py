"""Output pixels are the rows of a product, and (tap, input channel) its depth.

An image or a weight is (pointer, four strides), its axes in torch's logical order. An axis of the
window is (input size, output size, taps, stride, padding, dilation).
"""

import triton
import triton.language as tl

from ..epilogue import finish
from ..indexing import grouped_tile
from ..matmul.kernels import store_partial


@triton.jit
def _split_pixel(pixel: tl.tensor, down: tl.tuple, across: tl.tuple) -> tl.tuple:
    return pixel // across[1] // down[1], pixel // across[1] % down[1], pixel % across[1]


@triton.jit
def _source(
    position: tl.tensor, tap: tl.tensor, axis: tl.tuple, TRANSPOSED: tl.constexpr
) -> tl.tuple:
    """The input position that an output position reads through a tap, and whether there is one."""
    if TRANSPOSED:
        spread = position + axis[4] - tap * axis[5]
        source = spread // axis[3]
        present = (spread >= 0) & (source * axis[3] == spread)
    else:
        source = position * axis[3] - axis[4] + tap * axis[5]
        present = source >= 0
    return source, present & (source < axis[0])


@triton.jit
def _gather(
    x: tl.tuple, pixels: tl.tuple, tap: tl.tensor, channel: tl.tensor, wanted: tl.tensor,
    down: tl.tuple, across: tl.tuple, TRANSPOSED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    row, in_rows = _source(pixels[1], tap // across[2], down, TRANSPOSED)
    column, in_columns = _source(pixels[2], tap % across[2], across, TRANSPOSED)
    cells = x[0] + (pixels[0] * x[1] + row * x[3] + column * x[4] + channel * x[2])
    return tl.load(cells, wanted & in_rows & in_columns, other=0.0)


@triton.jit
def _place(m: tl.tensor, n: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    tiles_m, tiles_n = tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    tile_m, tile_n = grouped_tile(tl.program_id(0) % (tiles_m * tiles_n), tiles_m, tiles_n)
    rows = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    return tl.program_id(0) // (tiles_m * tiles_n), rows, tile_n * BLOCK_N + tl.arange(0, BLOCK_N)


@triton.jit
def conv2d_tiled(
    x: tl.tuple, weight: tl.tuple, group_stride: tl.tensor, down: tl.tuple, across: tl.tuple,
    runs: tl.tensor, channels: tl.tensor, ending: tl.tuple, ACTIVATION: tl.constexpr,
    FUNCTION: tl.constexpr, PRECISION: tl.constexpr, TRANSPOSED: tl.constexpr, EVEN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """The ending's batch is (group, run of evenly spaced pixels); NHWC has one run. With EVEN,
    BLOCK_K divides `channels`, so each step stays within one tap."""
    batch, rows, columns = _place(ending[1], ending[2], BLOCK_M, BLOCK_N)
    group = batch // runs
    pixels = _split_pixel(batch % runs * ending[1] + rows[:, None], down, across)
    filters = weight[0] + group * group_stride
    depth = down[2] * across[2] * channels
    lanes = tl.arange(0, BLOCK_K)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for done in range(0, depth, BLOCK_K):
        x_wanted, weight_wanted = (rows < ending[1])[:, None], (columns < ending[2])[None, :]
        if EVEN:
            x_tap = done // channels
            weight_tap = x_tap
            channel = tl.multiple_of(done % channels, BLOCK_K) + lanes
        else:
            tap, channel = (done + lanes) // channels, (done + lanes) % channels
            x_tap, weight_tap = tap[None, :], tap[:, None]
            x_wanted = x_wanted & (done + lanes < depth)[None, :]
            weight_wanted = weight_wanted & (done + lanes < depth)[:, None]
        source = group * channels + channel[None, :]
        x_tile = _gather(x, pixels, x_tap, source, x_wanted, down, across, TRANSPOSED)
        cells = weight_tap // across[2] * weight[3] + weight_tap % across[2] * weight[4]
        cells += channel[:, None] * weight[2] + columns[None, :] * weight[1]
        weight_tile = tl.load(filters + cells, weight_wanted, other=0.0)
        total = tl.dot(x_tile, weight_tile, total, input_precision=PRECISION)
    finish(total, ending, batch, rows, columns, ACTIVATION, FUNCTION)


@triton.jit
def conv2d_depthwise(
    x: tl.tuple, weight: tl.tuple, down: tl.tuple, across: tl.tuple, ending: tl.tuple,
    ACTIVATION: tl.constexpr, FUNCTION: tl.constexpr, TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Each channel is its own group, which leaves tensor cores nothing to do."""
    batch, rows, columns = _place(ending[1], ending[2], BLOCK_M, BLOCK_N)
    pixels = _split_pixel(batch * ending[1] + rows[:, None], down, across)
    wanted = (rows < ending[1])[:, None] & (columns < ending[2])[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for tap in range(down[2] * across[2]):
        values = _gather(x, pixels, tap, columns[None, :], wanted, down, across, TRANSPOSED)
        cells = columns * weight[1] + tap // across[2] * weight[3] + tap % across[2] * weight[4]
        factors = tl.load(weight[0] + cells, columns < ending[2], other=0.0)
        total += values.to(tl.float32) * factors.to(tl.float32)[None, :]
    finish(total, ending, batch, rows, columns, ACTIVATION, FUNCTION)


@triton.jit
def conv2d_weight_gradient(
    dy: tl.tuple, x: tl.tuple, partial: tl.tensor, down: tl.tuple, across: tl.tuple,
    count: tl.tensor, splits: tl.tensor, per_split: tl.tensor, ending: tl.tuple,
    ACTIVATION: tl.constexpr, FUNCTION: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """A product of (output channel, pixel) and (pixel, input channel) for each group and tap."""
    part, rows, columns = _place(ending[1], ending[2], BLOCK_M, BLOCK_N)
    batch = part // splits
    group, tap = batch // (down[2] * across[2]), batch % (down[2] * across[2])
    first = part % splits * per_split
    end = tl.minimum(count, first + per_split)
    filters, sources = group * ending[1] + rows[None, :], group * ending[2] + columns[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(first, end, BLOCK_K):
        pixel = start + tl.arange(0, BLOCK_K)[:, None]
        pixels = _split_pixel(pixel, down, across)
        cells = pixels[0] * dy[1] + pixels[1] * dy[3] + pixels[2] * dy[4] + filters * dy[2]
        upstream = tl.load(dy[0] + cells, (pixel < end) & (rows < ending[1])[None, :], other=0.0)
        wanted = (pixel < end) & (columns < ending[2])[None, :]
        x_tile = _gather(x, pixels, tap, sources, wanted, down, across, False)
        total = tl.dot(upstream.T, x_tile, total, input_precision=PRECISION)
    if partial is None:
        finish(total, ending, batch, rows, columns, ACTIVATION, FUNCTION)
    else:
        store_partial(partial, total, part, rows, columns, ending[1], ending[2])
