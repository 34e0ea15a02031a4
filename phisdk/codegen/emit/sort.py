"""A stable argsort of dense rows of any length: rank short runs, then merge them pairwise.

Every launch spreads over all the elements, so one long row keeps the whole device busy.
"""

from __future__ import annotations

from functools import cache

from phisdk.codegen.calls import Argument, Call, Scratch, Slot
from phisdk.codegen.lowering import NARROW_LIMIT
from phisdk.codegen.target import Target
from phisdk.core.dtype import DataType
from phisdk.core.shapes import ceil_div, ceil_power_of_two
from phisdk.dispatch.context import KernelContext
from phisdk.ir.builder import Builder
from phisdk.ir.combiners import combiner_for
from phisdk.ir.expr import Expr, where
from phisdk.ir.functions import fmod, isnan, maximum, minimum, trunc_divide
from phisdk.ir.statements import PROGRAM_IDS, Assign, Buffer, Kernel, Store
from phisdk.ir.tiles import Axis, Tile, bitcast, buffer, literal, load, store
from phisdk.ir.unsigned import integer_of_size

RUN = 32
_INT32, _INT64 = DataType.int32, DataType.int64


def _key_dtype(dtype: DataType) -> DataType:
    return integer_of_size(max(dtype.itemsize, 4))


def _order_key(x: Expr) -> Expr:
    """An integer that compares as `x` does, with NaN largest and the two zeros equal."""
    dtype = _key_dtype(x.dtype)
    if not x.dtype.is_float:
        return x.to(dtype)
    x, largest = x.to(x.dtype.compute), dtype.limits[1]
    size = bitcast(x, dtype) & largest
    return where(isnan(x), largest, where(x < 0, 0 - size, size))


@cache
def _rank_runs(dtype: DataType, index: DataType, runs: int) -> Kernel:
    """An element's place in its run is the number of those that must come before it."""
    builder, key_dtype = Builder("v"), _key_dtype(dtype)
    scalars = Tile("rows", index), Tile("length", index), Tile("inverted", key_dtype)
    rows, length, inverted = (scalar.value for scalar in scalars)
    run = PROGRAM_IDS[0].value.to(index) * runs + Axis(0, runs).coordinate
    across = trunc_divide(length + (RUN - 1), literal(RUN, index))
    row, first = trunc_divide(run, across), fmod(run, across) * RUN

    def keys_along(position: int) -> tuple[Expr, Expr, Expr]:
        lane = Axis(position, RUN).coordinate
        inside = (row < rows) & (first + lane < length)
        key = _order_key(load(buffer("x"), row * length + first + lane, dtype, inside)) ^ inverted
        # What lies past the end sorts last, being largest and coming later.
        padded = where(inside, key, key_dtype.limits[1])
        shape = (runs, RUN, 1) if position == 1 else (runs, 1, RUN)
        return builder.assign(padded, shape).value, lane, inside

    (other, other_lane, _), (own, lane, inside) = keys_along(1), keys_along(2)
    is_before = (other < own) | (other.eq(own) & (other_lane < lane))
    total = combiner_for("sum", _INT32)
    (rank,) = builder.reduce([is_before.to(_INT32)], (runs, RUN, RUN), 1, total)
    place = row * length + first + rank.value
    stores = (
        store(buffer("keys"), place, own, inside),
        store(buffer("order"), place, (first + lane).to(_INT64), inside),
    )
    builder.add(Store(rank.shape, stores))
    buffers = Buffer("keys", key_dtype), Buffer("order", _INT64), Buffer("x", dtype)
    return Kernel("rank_runs", buffers, scalars, builder.block)


@cache
def _merge_runs(dtype: DataType, index: DataType, lanes: int) -> Kernel:
    """Each lane finds where its chunk of the merged pair starts in both runs, and merges on."""
    builder, shape = Builder("v"), (lanes,)
    scalars = tuple(Tile(name, index) for name in ("chunks", "length", "width", "chunk", "steps"))
    chunks, length, width, chunk, steps = (scalar.value for scalar in scalars)
    number = PROGRAM_IDS[0].value.to(index) * lanes + Axis(0, lanes).coordinate
    across = trunc_divide(length + chunk - 1, chunk)

    def kept(value: Expr) -> Expr:
        return builder.assign(value, shape).value

    def key(at: Expr, mask: Expr) -> Expr:
        return load(buffer("old_keys"), at, dtype, mask)

    row, column = kept(trunc_divide(number, across) * length), kept(fmod(number, across) * chunk)
    end = kept(where(number < chunks, row + length, 0))
    done = column & 2 * width - 1
    left = row + column - done
    middle = kept(minimum(left + width, end))
    stop = kept(minimum(middle + width, end))

    # Of the `done` elements before this chunk, `taken` came from the left run.
    taken = builder.assign(maximum(done - (stop - middle), 0), shape)
    with builder.loop(0, steps) as step:
        more = taken.value + (width >> step)
        is_possible = (more <= done) & (left + more <= middle)
        stays_first = key(left + more - 1, is_possible) <= key(middle + done - more, is_possible)
        builder.add(Assign(taken, where(is_possible & stays_first, more, taken.value)))

    next_left = builder.assign(left + taken.value, shape)
    with builder.loop(0, chunk) as step:
        place = row + column + step
        next_right = middle + (place - next_left.value)
        has_left, has_right = next_left.value < middle, next_right < stop
        first, second = key(next_left.value, has_left), key(next_right, has_right)
        takes_left = has_left & (~has_right | (first <= second))
        source = kept(where(takes_left, next_left.value, next_right))
        exists = place < stop
        stores = (
            store(buffer("keys"), place, key(source, exists), exists),
            store(
                buffer("order"), place, load(buffer("old_order"), source, _INT64, exists), exists
            ),
        )
        builder.add(Store(shape, stores))
        builder.add(Assign(next_left, next_left.value + (source < middle).to(index)))
    buffers = [Buffer(f"{age}keys", dtype) for age in ("", "old_")]
    buffers += [Buffer(f"{age}order", _INT64) for age in ("", "old_")]
    return Kernel("merge_runs", tuple(buffers), scalars, builder.block)


def sort_calls(ctx: KernelContext, target: Target) -> list[Call]:
    (x,), key_dtype = ctx.inputs, _key_dtype(ctx.inputs[0].dtype)
    rows, length = x.shape
    index = _INT64 if 4 * x.numel >= NARROW_LIMIT else _INT32
    levels = range(RUN.bit_length() - 1, (length - 1).bit_length())
    runs = rows * ceil_div(length, RUN)
    if target.interpreted:
        runs_each = min(ceil_power_of_two(runs), 512)
        lanes, longest_chunk = min(ceil_power_of_two(x.numel), 2**18), 1
    elif target.is_serial:
        runs_each, lanes, longest_chunk = 1, 1, min(ceil_power_of_two(target.grain), 4096)
    else:
        runs_each, lanes, longest_chunk = 4, target.group_size, 4

    # Launches alternate between two pairs of buffers, so as to end in the one with the output.
    pairs: list[dict[str, Argument]] = [
        {"keys": Scratch(key_dtype, x.numel), "order": order}
        for order in (Slot(0), Scratch(_INT64, x.numel))
    ]
    if len(levels) % 2:
        pairs.reverse()
    arguments = pairs[0] | {"x": Slot(1), "rows": rows, "length": length}
    arguments["inverted"] = -int(ctx.attrs["descending"])
    grid = ceil_div(runs, runs_each), 1, 1
    calls = [Call(_rank_runs(x.dtype, index, runs_each), grid, arguments, runs_each * RUN * 8)]
    for level in levels:
        pairs.reverse()
        chunk = min(2 << level, longest_chunk)
        chunks = rows * ceil_div(length, chunk)
        arguments = pairs[0] | {f"old_{name}": old for name, old in pairs[1].items()}
        arguments |= {"chunks": chunks, "length": length, "width": 1 << level}
        arguments |= {"chunk": chunk, "steps": level + 1}
        grid = ceil_div(chunks, lanes), 1, 1
        calls.append(Call(_merge_runs(key_dtype, index, lanes), grid, arguments, lanes * chunk * 8))
    return calls
