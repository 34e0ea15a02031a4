"""A stable argsort of rows of any length: rank short runs, then merge them pairwise."""

import torch
import triton
import triton.language as tl

from phisdk.plugin import KernelContext, Launch
from phisdk_gpu.binding import TORCH_DTYPES, bind
from phisdk_gpu.generated.intrinsics import order_key
from phisdk_kernels import Buffer, Call, Plan, Scratch, Varying
from phisdk_kernels.launch.spec import ceil_div, power_of_two

RUN = 32


@triton.jit
def rank_runs(
    keys: tl.tensor, order: tl.tensor, x: tl.tensor, rows: tl.tensor, length: tl.tensor,
    DESCENDING: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """An element's place in its run is the number of those that must come before it."""
    run = tl.program_id(0).to(length.dtype) * RUNS + tl.arange(0, RUNS)[:, None]
    across = tl.cdiv(length, RUN)
    row, first, lane = run // across, run % across * RUN, tl.arange(0, RUN)[None, :]
    inside = (row < rows) & (first + lane < length)
    value = tl.load(x + row * length + first + lane, inside, 0)
    key = order_key(tl.where(value == 0, tl.zeros_like(value), value), True)  # -0.0 equals 0.0
    if DESCENDING:
        key = ~key
    own, other = key[:, :, None], key[:, None, :]
    before = (other < own) | ((other == own) & (lane[:, None, :] < lane[:, :, None]))
    place = row * length + first + tl.sum((before & inside[:, None, :]).to(tl.int32), 2)
    tl.store(keys + place, key, inside)
    tl.store(order + place, first + lane, inside)


@triton.jit
def merge_runs(
    keys: tl.tensor, order: tl.tensor, old_keys: tl.tensor, old_order: tl.tensor, count: tl.tensor,
    length: tl.tensor, level: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each element searches the other run of its pair, which is 2**level long, for its place."""
    position = tl.program_id(0).to(length.dtype) * BLOCK + tl.arange(0, BLOCK)
    inside = position < count
    column, width = position % length, tl.full((), 1, length.dtype) << level
    start, within = position - column, column & (width - 1)
    is_second = (column & width) != 0
    own_run = column - within
    other_run = tl.where(is_second, own_run - width, own_run + tl.minimum(width, length - own_run))
    available = tl.minimum(length - other_run, width)
    key = tl.load(old_keys + position, inside, 0)
    passed = tl.zeros_like(position)
    for step in range(level + 1):
        reach = passed + (width >> step)
        exists = inside & (reach <= available)
        other = tl.load(old_keys + start + other_run + reach - 1, exists, 0)
        passed = tl.where(exists & ((other < key) | (is_second & (other == key))), reach, passed)
    place = start + tl.minimum(own_run, other_run) + within + passed
    tl.store(keys + place, key, inside)
    tl.store(order + place, tl.load(old_order + position, inside, 0), inside)


def argsort(ctx: KernelContext) -> Launch:
    machine, (x,) = ctx.device.machine, ctx.inputs
    rows, length = x.shape
    levels = range(RUN.bit_length() - 1, (length - 1).bit_length())
    out, source = Buffer(torch.int64), Buffer(TORCH_DTYPES[x.dtype])
    key_dtype = torch.int64 if x.dtype.itemsize == 8 else torch.int32
    # Passes alternate between two pairs of buffers, so as to end in the one that has `out`.
    pairs = [(Scratch(key_dtype, x.numel), order) for order in (out, Scratch(torch.int64, x.numel))]
    pairs = pairs[::-1] if len(levels) % 2 else pairs
    runs, large = rows * ceil_div(length, RUN), machine.wants_large_tiles
    runs_each = power_of_two(runs, most=512) if large else 4
    block = power_of_two(x.numel, most=2**18) if large else 256
    wide = x.numel >= 2**30
    calls = [
        Call(
            rank_runs, ceil_div(runs, runs_each), *pairs[0], source, Varying(rows), Varying(length),
            ctx.attrs["descending"], runs_each, RUN, wide=wide,
        )
    ]  # fmt: skip
    for level in levels:
        pairs.reverse()
        sizes = map(Varying, (x.numel, length, level))
        grid = ceil_div(x.numel, block)
        calls.append(Call(merge_runs, grid, *pairs[0], *pairs[1], *sizes, block, wide=wide))
    return bind(ctx, Plan(machine, (out, source), calls), range(2))
