"""The tiled matmul. Operands are packed into private arrays, so one kernel takes any strides."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from phisdk.codegen.c.dialect import CSyntax, CTarget
from phisdk.codegen.c.expressions import cast
from phisdk.codegen.c.library import TYPES
from phisdk.codegen.c.source import Signature, Source, offset
from phisdk.codegen.loops import Operand
from phisdk.codegen.lowering import NARROW_LIMIT
from phisdk.core.dtype import DataType
from phisdk.core.shapes import Shape, collapse
from phisdk.dispatch.context import KernelContext

FEWEST_ROWS = 3
FEWEST_PRODUCTS = 4096
"""Thinner or smaller products run as plain sums, which read each element once."""


class Tiles(NamedTuple):
    """A work item makes a panel of up to `panel` rows and `vectors * lanes` columns.

    It keeps `rows` of them in registers at a time, over `depth` steps of the inner dimension.
    """

    rows: int
    vectors: int
    lanes: int
    depth: int
    panel: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


@dataclass(frozen=True)
class Product:
    """What changes the code."""

    dtype: DataType
    tiles: Tiles
    batch_rank: int
    signature: Signature


def is_worth_tiling(ctx: KernelContext) -> bool:
    (out,), depth = ctx.outputs, ctx.inputs[0].shape[-1]
    large = min(out.shape[-2:]) >= FEWEST_ROWS and out.numel * depth >= FEWEST_PRODUCTS
    return ctx.dtype.is_float and large


def plan_product(
    ctx: KernelContext, syntax: CSyntax, target: CTarget
) -> tuple[Product, int, dict[str, int]]:
    """The kernel for a call, its number of work items and its run-time integers."""
    (out,), (a, b, bias) = ctx.outputs, ctx.inputs
    (m, n), k = out.shape[-2:], a.shape[-1]
    slots = {"out": 0, "left": 1, "right": 2, "bias": 3}
    strides = {"out": out.strides, "left": a.strides, "right": b.strides}
    if bias:
        strides["bias"] = (0,) * (out.ndim - 1) + bias.strides
    batch, steps = collapse(out.shape[:-2], *(x[:-2] for x in strides.values()))
    padding = max(2 - len(batch), 0)
    batch, steps = (1,) * padding + batch, [(0,) * padding + x for x in steps]

    # The transposed product, b.T @ a.T, is often cheaper to pack.
    flipped = {name: x[:-3:-1] for name, x in strides.items()}
    flipped["left"], flipped["right"] = flipped["right"], flipped["left"]
    straight = {name: x[-2:] for name, x in strides.items()}
    options = [
        (_cost(tiles, rows, columns, k, matrices), flips, tiles)
        for flips, rows, columns, matrices in [(False, m, n, straight), (True, n, m, flipped)]
        for tiles in _tilings(ctx.dtype.compute, syntax, target)
    ]
    _, flips, tiles = min(options)
    batch_steps = dict(zip(strides, steps, strict=True))
    if flips:
        m, n, slots["left"], slots["right"] = n, m, 2, 1
        batch_steps["left"], batch_steps["right"] = batch_steps["right"], batch_steps["left"]

    across = math.prod(batch) * -(-n // tiles.columns)
    down = max(-(-m // tiles.panel), target.threads // across)
    span = -(-m // (down * tiles.rows)) * tiles.rows
    values = {"m": m, "n": n, "depth": k, "span": span}
    values |= {"down": -(-m // span), "across": -(-n // tiles.columns)}
    values |= {f"batch{dim}": size for dim, size in enumerate(batch)}
    for name, (row, column) in (flipped if flips else straight).items():
        values |= {f"{name}_row": row, f"{name}_column": column}
        values |= {f"{name}_batch{dim}": step for dim, step in enumerate(batch_steps[name])}
    tensors = tuple(Operand(name, slots[name], ctx.dtype, (), ()) for name in strides)
    wide = max(out.span, a.span, b.span, *values.values()) >= NARROW_LIMIT
    product = Product(ctx.dtype, tiles, len(batch), Signature(tensors, (), tuple(values), wide))
    return product, across * values["down"], values


def _tilings(dtype: DataType, syntax: CSyntax, target: CTarget) -> list[Tiles]:
    lanes = max(target.vector_bytes // dtype.itemsize, 1) if syntax.vector else 1
    found = []
    for vectors in (target.registers // 8 or 1, 1):
        rows = min(target.registers * 3 // 4 // vectors, 12) or 1
        room = target.private_bytes // (dtype.itemsize * vectors * lanes)
        depth = max(min(room // 4, 128), 1)
        found.append(Tiles(rows, vectors, lanes, depth, max((room - depth) // rows, 1) * rows))
    return found


def _cost(tiles: Tiles, m: int, n: int, k: int, strides: dict[str, Shape]) -> float:
    """Rough cycles: two multiply-adds in each, and copies that are slow unless contiguous."""

    def copying(name: str) -> float:
        return 2 / tiles.lanes if strides[name][1] == 1 else 1

    panels = -(-n // tiles.columns)
    arithmetic = -(-m // tiles.rows) * tiles.rows * panels * k * max(tiles.vectors / 2, 0.6)
    packing = m * k * panels * copying("left") + -(-m // tiles.panel) * n * k * copying("right")
    return arithmetic + packing + m * n * copying("out")


def print_product(syntax: CSyntax, product: Product) -> Source:
    source, tiles = Source(syntax, product.signature), product.tiles
    real, columns = TYPES[product.dtype.compute], tiles.columns
    nbytes = tiles.lanes * product.dtype.compute.itemsize
    vector = syntax.vector if tiles.lanes > 1 else "typedef {scalar} {name};"
    source.declarations += [
        vector.format(scalar=real, name="Vector", lanes=tiles.lanes, bytes=nbytes),
        f"typedef union {{ Vector vectors[{tiles.vectors}]; {real} items[{columns}]; }} Line;",
    ]
    batch = [f"batch{dim}" for dim in range(product.batch_rank)]
    *at, across, down = source.coordinates("c", "item", [*batch, "across", "down"])
    source.add(
        f"const idx top = {down} * span, height = phi_least(span, m - top);",
        f"const idx edge = {across} * {columns}, width = phi_least({columns}, n - edge);",
    )
    for name, *_ in product.signature.tensors:
        corner = [
            0 if name == "right" else f"{name}_row",
            0 if name == "left" else f"{name}_column",
        ]
        steps = [*(f"{name}_{size}" for size in batch), *corner]
        source.add(f"{name} += {offset([*at, 'top', 'edge'], steps)};")
    source.add(f"Line sums[{tiles.panel}], lines[{tiles.depth}], zero;")
    source.add(f"{real} factors[{tiles.rows}][{tiles.depth}];")
    with source.loop("j", columns):
        source.add("zero.items[j] = 0;")
    with source.block(f"for (idx start = 0; start < depth; start += {tiles.depth})"):
        source.add(f"const idx steps = phi_least({tiles.depth}, depth - start);")
        _pack_right(source, product)
        with source.block(f"for (idx row = 0; row < height; row += {tiles.rows})"):
            _pack_left(source, product)
            _multiply(source, tiles)
    _write_out(source, product)
    return source


def _copy(source: Source, statement: str, rows: str, count: str, stride: str, usual: int) -> None:
    """`statement` for `i` below `rows` and `j` below `count`, with `stride` in place of `{step}`.

    The loops follow the order of the tensor's memory.
    """
    whole = f"if ({stride} == 1 && {count} == {usual})"
    with source.block(whole), source.loop("i", rows), source.loop("j", usual, source.syntax.simd):
        source.add(statement.format(step=1))
    with source.block(f"else if ({stride} == 1)"), source.loop("i", rows), source.loop("j", count):
        source.add(statement.format(step=1))
    with source.block("else"), source.loop("j", count), source.loop("i", rows):
        source.add(statement.format(step=stride))


def _widened(product: Product, element: str) -> str:
    return cast(element, product.dtype, product.dtype.compute)


def _pack_right(source: Source, product: Product) -> None:
    columns = product.tiles.columns
    element = _widened(product, "right[(start + i) * right_row + j * {step}]")
    with source.block(f"if (width < {columns} && start == 0)"), source.loop("i", "steps"):
        source.add("lines[i] = zero;")
    _copy(source, f"lines[i].items[j] = {element};", "steps", "width", "right_column", columns)


def _pack_left(source: Source, product: Product) -> None:
    """Rows past the end repeat the last one, and are never written out."""
    tiles = product.tiles
    row = "(idx)phi_least(row + i, height - 1)"
    element = _widened(product, f"left[{row} * left_row + (start + j) * {{step}}]")
    statement = f"factors[i][j] = {element};"
    _copy(source, statement, str(tiles.rows), "steps", "left_column", tiles.depth)


def _multiply(source: Source, tiles: Tiles) -> None:
    cells = [(i, v, f"s{i}_{v}") for i in range(tiles.rows) for v in range(tiles.vectors)]
    source.add(*(f"Vector {name} = zero.vectors[0];" for *_, name in cells))
    with source.loop("k", "steps"):
        source.add(*(f"{name} += factors[{i}][k] * lines[k].vectors[{v}];" for i, v, name in cells))
    for head, operator in (("if (start == 0)", "="), ("else", "+=")):
        with source.block(head):
            source.add(*(f"sums[row + {i}].vectors[{v}] {operator} {x};" for i, v, x in cells))


def _write_out(source: Source, product: Product) -> None:
    total = "sums[i].items[j]"
    if any(x.name == "bias" for x in product.signature.tensors):
        total = f"({total} + {_widened(product, 'bias[i * bias_row + j * bias_column]')})"
    rounded = cast(total, product.dtype.compute, product.dtype)
    statement = f"out[i * out_row + j * {{step}}] = {rounded};"
    _copy(source, statement, "height", "width", "out_column", product.tiles.columns)
