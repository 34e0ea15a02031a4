"""`Loops` as C: pointwise work, reductions, gathers, scatters, scans and sorts."""

from __future__ import annotations

from contextlib import nullcontext

from phisdk.codegen.c.dialect import CSyntax
from phisdk.codegen.c.expressions import Accumulator, key_dtype, order_key
from phisdk.codegen.c.library import TYPES
from phisdk.codegen.c.nest import Nest
from phisdk.codegen.c.schedule import Form
from phisdk.codegen.c.source import Source
from phisdk.codegen.loops import Fault, Loops, Store
from phisdk.ops.scalar import Expr

BLOCK = 256
"""Sums are formed in blocks of this many elements, which keeps rounding errors small."""
SIMD_BLOCK = 2048


def print_loops(syntax: CSyntax, loops: Loops, form: Form) -> Source:
    nest = Nest(syntax, loops, form)
    ordered = [node for node in loops.nodes if node.kind in _ORDERED]
    nest.add(*(f"i32 {fault.code}_met = 0;" for fault in loops.faults))
    with nest.rows():
        if ordered:
            _ORDERED[ordered[0].kind](nest, ordered[0])
        else:
            for stage in range(len(loops.stages)):
                _reduce(nest, stage)
            _finish(nest)
    nest.add(*(f"if ({fault.code}_met) *errors = {fault.code};" for fault in loops.faults))
    return nest


def _reduce(nest: Nest, stage: int) -> None:
    nodes = nest.loops.stages[stage]
    sums = [Accumulator(node, nest.syntax) for node in nodes]
    totals = {x: nest.per_row(x.type, x.identity) for x in sums}
    nest.hoist(node.args[0] for node in nodes)
    if nest.form.split:
        _reduce_in_parts(nest, stage, totals)
    else:
        worth = nest.loops.worth_keeping[stage] if nest.form.kept else []
        kept = {node: f"kept{stage}_{i}" for i, node in enumerate(worth)}
        nest.add(*(f"{TYPES[node.dtype]} {name}[{nest.form.kept}];" for node, name in kept.items()))
        _accumulate(nest, totals, kept)
        nest.known |= {node: f"{name}[at + k]" for node, name in kept.items()}
    nest.known |= {x.node: x.leaving(total) for x, total in totals.items()}


def _accumulate(nest: Nest, totals: dict[Accumulator, str], kept: dict[Expr, str]) -> None:
    with nest.runs(SIMD_BLOCK if nest.simd and not nest.abreast else BLOCK):
        blocks = {x: nest.per_row(x.type, x.identity) for x in totals}
        with nest.each_element():
            items = nest.values(*(x.node.args[0] for x in totals))
            nest.add(*(f"{name}[at + k] = {nest.known[node]};" for node, name in kept.items()))
            for x, item in zip(totals, items, strict=True):
                with nest.block():
                    nest.add(f"const {x.type} entering = {x.entering(item)};")
                    nest.add(x.update(blocks[x], "entering"))
        with nest.each_row():
            nest.add(*(x.update(total, blocks[x]) for x, total in totals.items()))


def _reduce_in_parts(nest: Nest, stage: int, totals: dict[Accumulator, str]) -> None:
    """The launch for this stage leaves each part's result in scratch; later ones combine them."""
    before = sum(map(len, nest.loops.stages[:stage]))
    row = "row + j" if nest.abreast else "row"
    cells = {
        x: f"(({nest.syntax.memory}{x.type} *)(scratch + (i64){slot} * rows * parts))"
        for slot, x in enumerate(totals, before)
    }
    with nest.block(f"if (stage == {stage})"):
        _accumulate(nest, totals, {})
        with nest.each_row():
            nest.add(*(f"{cells[x]}[part * rows + {row}] = {totals[x]};" for x in totals))
        nest.add("continue;")
    with nest.loop("p", "parts"), nest.each_row():
        nest.add(*(x.update(totals[x], f"{cells[x]}[p * rows + {row}]") for x in totals))


def _finish(nest: Nest) -> None:
    loops = nest.loops
    stores = [
        store
        for store in loops.stores
        if store.operand.varies or (loops.inner and store.offset is not None)
    ]
    faults = [fault for fault in loops.faults if fault.condition in loops.varying]
    if stores or faults:
        nest.hoist(root for store in stores for root in store.roots)
        with nest.runs(), nest.each_element():
            _conclude(nest, stores, faults)
    stores = [store for store in loops.stores if store not in stores]
    faults = [fault for fault in loops.faults if fault not in faults]
    if stores or faults:
        with nest.block("if (part == 0)") if nest.form.split else nullcontext(), nest.each_row():
            _conclude(nest, stores, faults)


def _conclude(nest: Nest, stores: list[Store], faults: list[Fault]) -> None:
    for fault in faults:
        nest.add(f"{fault.code}_met |= {nest.values(fault.condition)[0]};")
    nest.write(stores)


def _scan(nest: Nest, node: Expr) -> None:
    x = Accumulator(node, nest.syntax)
    before = nest.per_row(x.type, x.identity)
    # A product stays in one block: a later one could overflow where the whole does not.
    with nest.runs(BLOCK if node.kind == "cumsum" else 0):
        block = nest.per_row(x.type, x.identity)
        with nest.each_element(in_order=True):
            nest.add(x.update(block, *nest.values(*node.args)))
            nest.add(f"{x.type} so_far = {before};", x.update("so_far", block))
            nest.known[node] = "so_far"
            nest.write(nest.loops.stores)
        with nest.each_row():
            nest.add(x.update(before, block))


_MERGE_SORT = """\
for (i64 sorted = 1; sorted < length; sorted *= 2) {
  for (i64 start = 0; start < length; start += 2 * sorted) {
    const i64 middle = phi_least(start + sorted, length), stop = phi_least(middle + sorted, length);
    for (i64 to = start, left = start, right = middle; to < stop; to++) {
      int takes_left = right == stop || (left < middle && pairs[2 * left] <= pairs[2 * right]);
      const i64 from = takes_left ? left : right;
      spare[2 * to] = pairs[2 * from]; spare[2 * to + 1] = pairs[2 * from + 1];
      left += takes_left; right += 1 - takes_left;
    }
  }
  swap = pairs; pairs = spare; spare = swap;
}"""


def _argsort(nest: Nest, node: Expr) -> None:
    """A stable merge sort of (integer key, position) pairs in scratch."""
    dtype = node.args[0].dtype
    nest.add(
        f"{nest.syntax.memory}i64 *pairs = scratch + (i64)4 * row * length,"
        " *spare = pairs + (i64)2 * length, *swap;"
    )
    with nest.runs(), nest.each_element(in_order=True):
        (key,) = nest.values(*node.args)
        if dtype.is_float:
            nest.add(f"const {TYPES[dtype]} unsigned_zero = {key} == 0 ? 0 : {key};")
            key = order_key("unsigned_zero", dtype, key_dtype(dtype).limits[1])
        nest.add(f"pairs[(i64)2 * (at + k)] = {'~' if node.value else ''}(i64){key};")
        nest.add("pairs[(i64)2 * (at + k) + 1] = at + k;")
    nest.add(*_MERGE_SORT.splitlines())
    with nest.runs(), nest.each_element(in_order=True):
        nest.known[node] = "pairs[(i64)2 * (at + k) + 1]"
        nest.write(nest.loops.stores)


_ORDERED = {"cumsum": _scan, "cumprod": _scan, "argsort": _argsort}
