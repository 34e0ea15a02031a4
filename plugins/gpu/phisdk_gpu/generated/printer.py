"""`Loops` as the source of Triton kernels.

A program holds ROWS rows, BLOCK columns at a time, and passes over them once for each stage of
reductions and once more to store. When programs share a row, each pass is a kernel of its own,
which leaves one partial result a program for the later ones to combine.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

from phisdk.plugin import DataType, Expr, Loops, Store, scalar
from phisdk_gpu.generated.expressions import HEADER, Block, cast, literal, operation
from phisdk_gpu.generated.tiling import Form

_SCANS = {"cumsum": "sum", "cumprod": "prod"}
_STEPS = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}
_ON_BOOLS = {"sum": "amax", "prod": "amin"}


class Source(NamedTuple):
    text: str
    kernels: tuple[str, ...]
    """In the order of launch. Each takes the operands that have memory, the numbers, the integers,
    the partials, then `word, rows, length, parts, spread, chunk, ROWS, BLOCK, PARTS`."""
    partials: tuple[DataType, ...]
    ends_along_rows: bool
    """Whether the last kernel passes over the columns, or only stores one value for each row."""


@lru_cache(maxsize=4096)
def print_loops(loops: Loops, form: Form, carriers: tuple[DataType, ...]) -> Source:
    """`carriers` are the types in which the numbers arrive."""
    stages = loops.stages + [[_total(node)] for node in loops.nodes if node.kind in _SCANS]
    partials = [node for stage in stages for node in stage] if form == "split" else []
    parameters = [
        *(operand.name for operand in loops.operands if operand.dtype),
        *(number.name for number in loops.numbers),
        *loops.integers,
        *(f"p{i}" for i in range(len(partials))),
        "word, rows, length, parts, spread, chunk",
        "ROWS: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr",
    ]
    bodies = {}
    for number, stage in enumerate(stages if partials else ()):
        kernel = _Kernel(loops, form, carriers, partials)
        kernel.combine(partials[: partials.index(stage[0])])
        kernel.leave_partials(stage)
        bodies[f"partial{number}"] = kernel.block.lines
    last = _Kernel(loops, form, carriers, partials)
    last.combine(partials)
    if not partials:
        for stage in loops.stages:
            last.reduce(stage)
    along_rows = last.store_all()
    bodies["generated"] = last.block.lines
    functions = [
        "\n".join(["@triton.jit", f"def {name}({', '.join(parameters)}):", *lines, ""])
        for name, lines in bodies.items()
    ]
    dtypes = tuple(node.dtype for node in partials)
    return Source("\n".join([HEADER, *functions]), tuple(bodies), dtypes, along_rows)


def _total(scan: Expr) -> Expr:
    """The reduction whose running value `scan` is."""
    kind = _SCANS[scan.kind]
    return Expr(_ON_BOOLS[kind] if scan.dtype is DataType.bool else kind, scan.dtype, scan.args)


def _identity(node: Expr, shape: str = "()") -> str:
    low, high = node.dtype.limits
    return literal({"sum": 0, "prod": 1, "amax": low, "amin": high}[node.kind], node.dtype, shape)


def _roots(stores: Iterable[Store]) -> list[Expr]:
    return [x for store in stores for x in store.roots]


def _terms(coordinates: str, steps: Sequence[Any]) -> list[str]:
    named = [(f"{coordinates}{axis}", step) for axis, step in enumerate(steps) if step]
    return [name if step == 1 else f"{name} * {step}" for name, step in named]


class _Kernel:
    def __init__(
        self, loops: Loops, form: Form, carriers: Sequence[DataType], partials: list[Expr]
    ) -> None:
        self.loops, self.form, self.partials = loops, form, partials
        self.carriers = {n.name: c for n, c in zip(loops.numbers, carriers, strict=True)}
        self.faults = list(loops.faults)
        self.scans = [node for node in loops.nodes if node.kind in _SCANS]
        self.varying = loops.varying | {
            node for node in loops.nodes if not set(self.scans).isdisjoint((node, *node.args))
        }
        self.carries: dict[Expr, str] = {}
        self.block = Block(self._special)
        self.write: Callable[..., None] = self.block.write
        self._open()

    # Positions

    def _open(self) -> None:
        self.write(f"tile = tl.program_id(0){'.to(tl.int64)' * self.loops.wide}")
        if self.form == "split":
            self.write("part = tile % spread", "tile = tile // spread")
        self.write(f"row = tile * ROWS + tl.arange(0, ROWS){'[:, None]' * (self.form != 'flat')}")
        self.write("in_rows = row < rows")
        self._unravel("row", "i", self.loops.outer)
        if self.form == "whole":
            self._columns("")

    def _columns(self, start: str) -> None:
        lanes = f"tl.arange(0, BLOCK)[None, :]{'.to(tl.int64)' * self.loops.wide}"
        self.write(f"column = {start}{lanes}", "in_columns = column < length")
        self.write("inside = in_rows & in_columns")
        self._unravel("column", "j", self.loops.inner)

    def _unravel(self, position: str, coordinates: str, sizes: Sequence[str]) -> None:
        for axis in range(len(sizes) - 1, 0, -1):
            self.write(f"{coordinates}{axis} = {position} % {sizes[axis]}")
            position = self.block.let(f"{position} // {sizes[axis]}")
        self.write(f"{coordinates}0 = {position}")

    def _offsets(self, name: str) -> list[str]:
        operand = self.loops.by_name[name]
        return _terms("i", operand.outer) + _terms("j", operand.inner)

    def _cells(self, name: str, offset: Expr | None = None) -> str:
        further = [] if offset is None else [self.block.value(offset)]
        return " + ".join([name, *(f"({term})" for term in self._offsets(name) + further)])

    @contextmanager
    def _each_block(self, roots: Iterable[Expr]) -> Iterator[None]:
        """A pass over the columns. What does not vary along them is computed beforehand."""
        block = self.block
        for node in block.missing(roots):
            if node not in self.varying:
                block.value(node)
        if self.form in ("flat", "whole"):
            yield
            self._report_faults()
            return
        known = dict(block.names)
        own = "part * chunk, tl.minimum(length - part * chunk, chunk) + part * chunk"
        self.write(f"for start in range({own if self.form == 'split' else '0, length'}, BLOCK):")
        block.indent += "    "
        self._columns("start + ")
        yield
        self._report_faults()
        block.indent, block.names = block.indent[4:], known

    # Nodes

    def _special(self, block: Block, node: Expr) -> str | None:
        match node.kind:
            case "number":
                return cast(node.value, self.carriers[node.value], node.dtype)
            case "size":
                return f"{node.value}.to(tl.int64)"
            case "index":
                offset = " + ".join(self._offsets(node.value))
                return f"({offset}).to(tl.int64)" if offset else literal(0, node.dtype)
            case "input":
                operand = self.loops.by_name[node.value]
                masks = [["", "in_columns"], ["in_rows", "inside"]]
                mask = masks[any(operand.outer)][operand.varies]
                return f"tl.load({self._cells(node.value)}{mask and f', {mask}, 0'})"
            case "fetch":
                shape, mask = self._extent(node in self.varying)
                cells = self._cells(node.value, *node.args)
                return f"tl.load(tl.broadcast_to({cells}, {shape}), {mask}, 0)"
            case "cumsum" | "cumprod":
                return f"row_{node.kind}({self._padded(_total(node))}, {self.carries[node]})"
        return None

    def _extent(self, along_rows: bool) -> tuple[str, str]:
        """The shape of a value, and which of its lanes exist."""
        if self.form == "flat":
            return "(ROWS,)", "in_rows"
        return ("(ROWS, BLOCK)", "inside") if along_rows else ("(ROWS, 1)", "in_rows")

    def _padded(self, reduction: Expr) -> str:
        return f"tl.where(inside, {self.block.value(reduction.args[0])}, {_identity(reduction)})"

    def _report_faults(self) -> None:
        """Each in the first pass that has the reductions it needs."""
        for fault in list(self.faults):
            if all(x.kind not in scalar.REDUCTIONS for x in self.block.missing([fault.condition])):
                self.faults.remove(fault)
                condition = self.block.value(fault.condition)
                self.write(f"report(word, {fault.code}, {condition} & {self._extent(True)[1]})")

    # Passes

    def reduce(self, stage: list[Expr]) -> None:
        block, whole = self.block, self.form == "whole"
        totals = [] if whole else [block.let(_identity(node, "(ROWS, BLOCK)")) for node in stage]
        with self._each_block(node.args[0] for node in stage):
            for i, node in enumerate(stage):
                padded = self._padded(node)
                if whole:
                    totals.append(padded)
                else:
                    step = operation(_STEPS[node.kind], node.dtype, totals[i], padded)
                    self.write(f"{totals[i]} = {step}")
        for node, total in zip(stage, totals, strict=True):
            block.names[node] = block.let(f"row_{node.kind}({total})")

    def leave_partials(self, stage: list[Expr]) -> None:
        self.reduce(stage)
        for node in stage:
            cells = f"p{self.partials.index(node)} + row * parts + part"
            self.write(f"tl.store({cells}, {self.block.names[node]}, in_rows)")

    def combine(self, reductions: list[Expr]) -> None:
        """Finish what earlier kernels began. A scan starts from the parts before its own."""
        for node in reductions:
            others = self.block.let("tl.arange(0, PARTS)[None, :]")
            mask = f"in_rows & ({others} < {'part' if self.scans else 'parts'})"
            cells = f"p{self.partials.index(node)} + row * parts + {others}"
            loaded = f"tl.where({mask}, tl.load({cells}, {mask}, 0), {_identity(node)})"
            self.block.names[node] = self.block.let(f"row_{node.kind}({loaded})")
        if reductions:
            # An earlier kernel has reported the faults that need none of these.
            done = [node.args[0] for node in reductions]
            self.faults = [f for f in self.faults if f.condition not in scalar.walk(done)]

    def store_all(self) -> bool:
        """Returns whether that takes a pass over the columns."""
        block = self.block
        along = [store for store in self.loops.stores if self._is_along_rows(store)]
        for scan in self.scans:
            start = block.names.get(_total(scan)) or _identity(_total(scan), "(ROWS, 1)")
            self.carries[scan] = block.let(start)
        per_row = [store for store in self.loops.stores if store not in along]
        # An output may be an input's own memory, so every load comes before any store.
        for root in _roots(per_row):
            block.value(root)
        passes = bool(along or self.faults)
        if passes:
            roots = _roots(along) + [fault.condition for fault in self.faults]
            with self._each_block(roots):
                for root in roots:
                    block.value(root)
                for store in along:
                    self._store(store, along_rows=True)
                for scan in self.scans if self.form != "whole" else ():
                    self.write(f"{self.carries[scan]} = last_column({block.names[scan]})")
        for store in per_row:
            self._store(store, along_rows=False)
        return passes

    def _is_along_rows(self, store: Store) -> bool:
        return store.operand.varies or store.accumulate or not self.varying.isdisjoint(store.roots)

    def _store(self, store: Store, along_rows: bool) -> None:
        shape, mask = self._extent(along_rows)
        if self.form == "split" and not along_rows:
            mask += " & (part == 0)"
        if store.mask is not None:
            mask += f" & {self.block.value(store.mask)}"
        value = self.block.value(store.value)
        cells = f"tl.broadcast_to({self._cells(store.operand.name, store.offset)}, {shape})"
        if store.accumulate:
            self.write(f'tl.atomic_add({cells}, {value}, {mask}, sem="relaxed")')
        else:
            self.write(f"tl.store({cells}, {value}, {mask})")
