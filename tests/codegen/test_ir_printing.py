"""The IR as text."""

from phisdk import DataType
from phisdk.ir import statements as ir
from phisdk.ir.printing import format_block, format_kernel
from phisdk.ir.tiles import Axis, Tile, buffer, literal, load, store

FLOAT, INT = DataType.float32, DataType.int32
N = Tile("n", INT)


def test_a_kernel_shows_its_parameters_tiles_and_masks():
    at, row = Axis(0, 8).coordinate, Tile("row", FLOAT, (8,))
    body = [
        ir.Assign(row, load(buffer("x"), at, FLOAT), at < N.value),
        ir.Store((8,), (store(buffer("x"), at, (row.value + 1) * 2),)),
    ]
    assert format_kernel(ir.Kernel("scale", (ir.Buffer("x", FLOAT),), (N,), body)).splitlines() == [
        "kernel scale(x: *float32, n: int32):",
        "  row: float32[8] = load(x, i0, True, 0.0) if i0 < n",
        "  Store(shape=(8,), stores=store(x, i0, True, (row[i0] + 1.0) * 2.0))",
    ]


def test_nested_blocks_are_indented():
    k, one = Tile("k", INT), literal(1, INT)
    branch = ir.If(k.value.eq(2), [ir.Abort()], [ir.Barrier()])
    assert format_block([ir.For(k, one, N.value, one, [branch])]).splitlines() == [
        "for k in range(1, n, 1):",
        "  if k == 2:",
        "    Abort()",
        "  else:",
        "    Barrier()",
    ]


def test_a_shared_value_is_written_once():
    value = N.value
    for _ in range(50):
        value = value * value
    lines = format_block([ir.Assign(N, value)]).splitlines()
    assert lines[:2] == ["%0 = n * n", "%1 = %0 * %0"]
    assert lines[49:] == ["n: int32 = %48 * %48"]
