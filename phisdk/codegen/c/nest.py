"""The loops around a kernel's statements, and the values of nodes inside them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import count

from phisdk.codegen.c.dialect import CSyntax
from phisdk.codegen.c.expressions import cast, intrinsic, literal
from phisdk.codegen.c.library import TYPES
from phisdk.codegen.c.schedule import Form, signature_of
from phisdk.codegen.c.source import Source, offset
from phisdk.codegen.loops import Loops, Operand, Store
from phisdk.core.dtype import DataType
from phisdk.ops.scalar import Expr


class Nest(Source):
    """A work item takes `span` rows. `k` counts along a row, and `j` across rows that go abreast.

    Both count within a run: a stretch of the last dimension, which needs no division.
    """

    def __init__(self, syntax: CSyntax, loops: Loops, form: Form) -> None:
        super().__init__(syntax, signature_of(loops, form))
        self.loops, self.form = loops, form
        self.abreast = bool(form.lanes) or not loops.inner
        collides = any(store.offset is not None and not form.lanes for store in loops.stores)
        self.simd = syntax.simd if form.simd and not collides else ""
        self.known: dict[Expr, str] = {}
        self._serial = count()
        self._in_run = False

    @contextmanager
    def rows(self) -> Iterator[None]:
        """Over this item's rows, of which it takes the elements from `begin` to `end`."""
        if self.form.split:
            self.add(
                "const idx part = (idx)item % parts, first = (idx)item / parts * span;",
                "const idx begin = part * part_length;",
                "const idx end = phi_least(begin + part_length, length);",
            )
        else:
            self.add("const idx first = (idx)item * span, begin = 0, end = length;")
        self.add("const idx last = phi_least(first + span, rows);")
        with self.block("for (idx row = first, width = 1; row < last; row += width)"):
            at = self.coordinates("r", "row", self.loops.outer)
            if self.abreast:
                self.add(f"width = phi_least(last - row, {self.loops.outer[-1]} - {at[-1]});")
            if self.form.lanes:
                self.add(f"width = phi_least(width, {self.form.lanes});")
            for x in self.loops.operands:
                self.add(f"const idx {x.name}_row = {offset(at, x.outer)};")
            yield

    @contextmanager
    def each_row(self) -> Iterator[None]:
        with self._scope(), self.loop("j", "width", self.simd) if self.abreast else self.block():
            yield

    @contextmanager
    def runs(self, longest: int = 0) -> Iterator[None]:
        with self.block("for (idx at = begin, run; at < end; at += run)"):
            at = self.coordinates("e", "at", self.loops.inner)
            self.add(f"run = phi_least(end - at, {self.loops.inner[-1]} - {at[-1]});")
            if longest:
                self.add(f"run = phi_least(run, {longest});")
            for x in self.loops.operands:
                self.add(f"const idx {x.name}_run = {offset(at, x.inner, f'{x.name}_row')};")
            yield

    @contextmanager
    def each_element(self, in_order: bool = False) -> Iterator[None]:
        """Over one run of every row."""
        pragma = "" if self.abreast or in_order else self.simd
        across = self.each_row() if self.abreast else nullcontext()
        self._in_run = True
        with self._scope(), self.loop("k", "run", pragma), across:
            yield
        self._in_run = False

    @contextmanager
    def _scope(self) -> Iterator[None]:
        outside = dict(self.known)
        yield
        self.known = outside

    def per_row(self, kind: str, initial: str) -> str:
        """Declare a variable that each row has one of."""
        name = f"v{next(self._serial)}"
        self.add(f"{kind} {name}[{self.form.lanes}];" if self.abreast else f"{kind} {name};")
        name += "[j]" * self.abreast
        with self.each_row():
            self.add(f"{name} = {initial};")
        return name

    def hoist(self, roots: Iterable[Expr]) -> None:
        """Compute now whatever `roots` need that is the same all along the row."""
        if not self.abreast:
            for node in self._missing(roots):
                if node not in self.loops.varying:
                    self._define(node)

    def values(self, *roots: Expr) -> list[str]:
        for node in self._missing(roots):
            self._define(node)
        return [self.known[root] for root in roots]

    def write(self, stores: Iterable[Store]) -> None:
        """Every load comes first, since an output may be an input too."""
        stores = list(stores)
        self.values(*(root for store in stores for root in store.roots))
        for x, value, shift, mask, accumulate in stores:
            target, item = self.element(x, shift), self.known[value]
            if accumulate:
                dtype, wide = value.dtype, value.dtype.compute
                terms = cast(target, dtype, wide), cast(item, dtype, wide)
                kind = "bitwise_or" if dtype is DataType.bool else "add"
                item = cast(f"({intrinsic(kind, wide, terms, self.syntax)})", wide, dtype)
            guard = "" if mask is None else f"if ({self.known[mask]}) "
            self.add(f"{guard}{target} = {item};")

    def element(self, x: Operand, shift: Expr | None = None) -> str:
        moved = "" if shift is None else f" + (idx){self.known[shift]}"
        return f"{x.name}[{self._position(x)}{moved}]"

    def _position(self, x: Operand) -> str:
        along = x.inner[-1] if self._in_run else 0
        across = x.outer[-1] if self.abreast else 0
        return offset("kj", (along, across), f"{x.name}_{'run' if self._in_run else 'row'}")

    def _missing(self, roots: Iterable[Expr]) -> list[Expr]:
        wanted = set(roots)
        for node in reversed(self.loops.nodes):
            if node in wanted and node not in self.known:
                wanted.update(node.args)
        return [node for node in self.loops.nodes if node in wanted and node not in self.known]

    def _define(self, node: Expr) -> None:
        name = f"t{next(self._serial)}"
        self.add(f"const {TYPES[node.dtype]} {name} = {self._expression(node)};")
        self.known[node] = name

    def _expression(self, node: Expr) -> str:
        args = [self.known[arg] for arg in node.args]
        match node.kind:
            case "input" | "fetch":
                loaded = self.element(self.loops.by_name[node.value], *node.args)
                return f"{loaded} != 0" if node.dtype is DataType.bool else loaded
            case "index":
                return self._position(self.loops.by_name[node.value])
            case "size" | "number":
                return node.value
            case "const":
                return literal(node.value, node.dtype)
            case "cast":
                return cast(args[0], node.args[0].dtype, node.dtype)
        return intrinsic(node.kind, node.dtype, args, self.syntax)
