"""Rotary position embedding: each pair (a, b) becomes (a cos - b sin, b cos + a sin)."""

import triton
import triton.language as tl

from .launch import Call, Machine, Plan, Spec, cached_plan
from .launch.spec import allows_wide_loads, needs_64_bits, require_floats, require_shape
from .rows import Rows, load_tile, row_span, store_tile


@triton.jit
def rotate_pairs(
    out: tl.tuple, x: tl.tuple, cos: tl.tuple, sin: tl.tuple, shape: tl.tuple,
    INTERLEAVED: tl.constexpr, INVERSE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:  # fmt: skip
    """The width in `shape` counts pairs."""
    span = row_span(shape, tl.program_id(0), ROWS)
    doubled = span[0], span[1], span[2], 2 * span[3]
    for start in range(0, shape[2], BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        if INTERLEAVED:
            columns = 2 * start + tl.arange(0, 2 * BLOCK)
            a, b = tl.split(tl.reshape(load_tile(x, doubled, columns, 0.0), (ROWS, BLOCK, 2)))
        else:
            a = load_tile(x, span, pairs, 0.0)
            b = load_tile((x[0] + shape[2] * x[2], x[1], x[2]), span, pairs, 0.0)
        cosine, sine = load_tile(cos, span, pairs, 0.0), load_tile(sin, span, pairs, 0.0)
        if INVERSE:
            sine = -sine
        first, second = a * cosine - b * sine, b * cosine + a * sine
        if INTERLEAVED:
            store_tile(out, doubled, columns, tl.interleave(first, second))
        else:
            store_tile(out, span, pairs, first)
            store_tile((out[0] + shape[2] * out[2], out[1], out[2]), span, pairs, second)


@cached_plan
def plan_rotary(
    machine: Machine,
    out: Spec,
    x: Spec,
    cos: Spec,
    sin: Spec,
    *,
    interleaved: bool = False,
    inverse: bool = False,
) -> Plan:
    """`run(out, x, cos, sin)`. The tables broadcast to `x` with its last axis halved.

    Pairs are the two halves of that axis, or neighbours if `interleaved`. `inverse` turns the
    other way, which is the backward pass.
    """
    require_floats(out=out, x=x, cos=cos, sin=sin)
    require_shape(x.shape, out=out)
    if not x.shape or x.shape[-1] % 2:
        raise ValueError(f"rotary embedding needs an even last axis, not the shape {x.shape}")
    half = (*x.shape[:-1], x.shape[-1] // 2)
    tables = {"cos": cos.broadcast_to(half, "cos"), "sin": sin.broadcast_to(half, "sin")}
    rows = Rows(-1, 1, out=out._replace(shape=half), x=x._replace(shape=half), **tables)
    # Loads of single elements hold an address each, and splitting pairs holds a second copy.
    aligned = all(map(allows_wide_loads, (x._replace(shape=half), *tables.values())))
    tiling = rows.tiling(machine, held=16 if aligned and not interleaved else 8)
    arguments = rows.arguments(tiling)
    arguments["wide"] = rows.wide or needs_64_bits(out, x)
    if rows.width == 1:  # an axis of one pair has lost its stride
        arguments |= {n: (*arguments[n][:2], s.strides[-1]) for n, s in (("out", out), ("x", x))}
    call = Call(
        rotate_pairs, rows.tiles(tiling), INTERLEAVED=interleaved, INVERSE=inverse, maxnreg=128,
        **arguments,
    )  # fmt: skip
    return Plan(machine, list(rows.buffers.values()), [call])
