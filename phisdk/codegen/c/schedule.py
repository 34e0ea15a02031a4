"""How the rows of `Loops` are shared among work items."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from phisdk.codegen.c.dialect import CTarget
from phisdk.codegen.c.source import Signature
from phisdk.codegen.loops import Loops, Lowered, Operand, Step

SMALL = 2048
"""Up to this many elements a launch costs more than the work, so one kernel takes any strides."""
SMALL_RANKS = 4, 2
SHORT_ROW = 16
MOST_LANES = 1024
LONGEST_PART = 1 << 16
"""Longer sums are split, for accuracy as well as speed."""
MOST_PARTS = 512
STRIP = 16
"""A transposition goes in strips this wide, so that both sides use whole cache lines."""


class Form(NamedTuple):
    """What changes the code."""

    simd: bool
    lanes: int = 0
    """If not zero, an item walks up to this many neighbouring rows abreast."""
    split: bool = False
    """Each row is cut into `parts`, and the kernel runs once for each `stage`."""
    kept: int = 0
    """If not zero, costly values are kept between passes in private arrays of this length."""


@dataclass(frozen=True)
class Schedule:
    loops: Loops
    form: Form
    items: int
    values: dict[str, int]
    scratch_bytes: int = 0

    @property
    def passes(self) -> int:
        return len(self.loops.stages) + 1 if self.form.split else 1


def signature_of(loops: Loops, form: Form) -> Signature:
    tensors = tuple(operand for operand in loops.operands if operand.dtype)
    split = ("parts", "part_length", "stage") if form.split else ()
    integers = (*loops.integers, "rows", "length", "span", *split)
    scratch = form.split or _sorts(loops)
    return Signature(tensors, loops.numbers, integers, loops.wide, scratch, bool(loops.faults))


def schedule(lowered: Lowered, target: CTarget, in_place: bool) -> Schedule:
    """`in_place` says that an output may be an input too."""
    form = Form(simd=lowered.rows * lowered.length > SMALL)
    if form.simd and target.grain > STRIP and (strips := _in_strips(lowered)):
        lowered, form = strips, form._replace(lanes=STRIP)
    rows, length = lowered.rows, lowered.length
    if not form.simd:
        general = _with_any_strides(lowered)
        if signature_of(general.loops, form).nbytes <= target.argument_bytes:
            lowered = general
    loops, span, parts = lowered.loops, -(-target.grain // length), 1
    if form.simd and (lanes := form.lanes or _lanes(lowered, target)):
        form = form._replace(lanes=lanes)
        span = max(span, min(lanes, -(-rows // (16 * target.threads)) * 16))
    items = -(-rows // span)
    # Parts of a row would race to read and write what it has only one of.
    if not in_place or len({store.operand.varies for store in loops.stores}) == 1:
        parts = _parts(items, length, target) if loops.stages and form.simd else 1
    values = lowered.values | {"rows": rows, "length": length, "span": span}
    scratch = 32 * rows * length if _sorts(loops) else 0
    if parts > 1:
        form = form._replace(split=True)
        values |= {"parts": parts, "part_length": -(-length // parts)}
        scratch = 8 * rows * parts * sum(map(len, loops.stages))
    elif form.simd and not form.lanes and (count := sum(map(len, loops.worth_keeping))):
        room = target.private_bytes // (8 * count)
        form = form._replace(kept=room if length <= room else 0)
    return Schedule(loops, form, items * parts, values, scratch)


def _sorts(loops: Loops) -> bool:
    return any(node.kind == "argsort" for node in loops.nodes)


def _lanes(lowered: Lowered, target: CTarget) -> int:
    """Rows go abreast where they are short, or lie closer together than their own elements."""
    loops = lowered.loops
    if not loops.inner or _sorts(loops) or lowered.values[loops.outer[-1]] < 8:
        return 0
    moving = [x for x in loops.operands if x.dtype and x.varies]
    strided_along = sum(isinstance(x.inner[-1], str) for x in moving)
    strided_across = sum(isinstance(x.outer[-1], str) for x in moving)
    scatters = any(
        store.offset is not None and store.operand.outer[-1] == 1 for store in loops.stores
    )
    if strided_along > strided_across or scatters or lowered.values[loops.inner[-1]] < SHORT_ROW:
        room = target.private_bytes // (16 * max(1, sum(map(len, loops.stages))))
        return min(MOST_LANES, target.grain // 16, room)
    return 0


def _in_strips(lowered: Lowered) -> Lowered | None:
    """Pointwise work as rows along the dimension in which a transposed input is contiguous."""
    loops = lowered.loops
    transposed = [x for x in loops.operands if x.dtype and isinstance(x.outer[-1], str)]
    dim = next((x.outer.index(1) for x in transposed if 1 in x.outer), None)
    scatters = any(store.offset is not None for store in loops.stores)
    if loops.inner or scatters or dim is None or lowered.values[loops.outer[dim]] < STRIP:
        return None

    operands = {
        x: x._replace(outer=x.outer[:dim] + x.outer[dim + 1 :], inner=(x.outer[dim],))
        for x in loops.operands
    }
    outer = loops.outer[:dim] + loops.outer[dim + 1 :]
    return Lowered(_rearranged(loops, outer, (loops.outer[dim],), operands), lowered.values)


def _parts(items: int, length: int, target: CTarget) -> int:
    for_speed = min(target.threads // items, length // max(4 * target.grain, 256))
    return min(max(for_speed, -(-length // LONGEST_PART)), MOST_PARTS)


def _with_any_strides(lowered: Lowered) -> Lowered:
    """The same work with every stride read at run time, and the ranks padded."""
    loops, known = lowered.loops, lowered.values
    kept = [node.value for node in loops.nodes if node.kind == "size"]
    values = {name: known[name] for name in [*kept, *(fault.code for fault in loops.faults)]}

    def named(prefix: str, steps: tuple[Step, ...], rank: int, padding: int) -> tuple[str, ...]:
        numbers = [padding] * (rank - len(steps)) + [known.get(str(n), n) for n in steps]
        fresh = {f"{prefix}{dim}": int(number) for dim, number in enumerate(numbers)}
        values.update(fresh)
        return tuple(fresh)

    outer_rank, inner_rank = SMALL_RANKS[0], SMALL_RANKS[1] if loops.inner else 0
    outer, inner = named("o", loops.outer, outer_rank, 1), named("i", loops.inner, inner_rank, 1)
    operands = {
        x: x._replace(
            outer=named(f"{x.name}_o", x.outer, outer_rank, 0),
            inner=named(f"{x.name}_i", x.inner, inner_rank, 0) if x.varies else (0,) * len(inner),
        )
        for x in loops.operands
    }
    general = _rearranged(loops, outer, inner, operands)
    return Lowered(replace(general, integers=tuple(values)), values)


def _rearranged(
    loops: Loops, outer: tuple[str, ...], inner: tuple[str, ...], operands: dict[Operand, Operand]
) -> Loops:
    stores = tuple(store._replace(operand=operands[store.operand]) for store in loops.stores)
    return replace(
        loops, outer=outer, inner=inner, operands=tuple(operands.values()), stores=stores
    )
