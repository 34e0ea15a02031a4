"""What every generated kernel does: find its positions, evaluate the formula there, and store."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce

from phisdk.codegen import loops as described
from phisdk.codegen.loops import Loops, Operand
from phisdk.codegen.schedule.types import Schedule, Tiling
from phisdk.core.dtype import DataType
from phisdk.core.shapes import Shape
from phisdk.ir.builder import Builder
from phisdk.ir.expr import Expr, rewrite
from phisdk.ir.functions import fmod, minimum, trunc_divide
from phisdk.ir.simplify import substitute
from phisdk.ir.statements import PROGRAM_IDS, Atomic, Buffer, Kernel, Store
from phisdk.ir.tiles import (
    TRUE,
    Axis,
    Tile,
    all_of,
    axes_of,
    buffer,
    literal,
    load,
    shape_of,
    store,
)

ERRORS = Buffer("errors", DataType.int32)


def passed_as(dtype: DataType) -> DataType:
    """The type of the argument that carries a Python number."""
    return DataType.int64 if dtype.is_integer else dtype


class Emitter(Builder):
    def __init__(self, loops: Loops, schedule: Schedule) -> None:
        super().__init__("v")
        self.loops, self.schedule = loops, schedule
        self.index = DataType.int64 if loops.wide else DataType.int32
        self.program = PROGRAM_IDS[0].value.to(self.index)
        self.buffers = [Buffer(x.name, x.dtype) for x in loops.operands if x.dtype]
        self.scalars = {x.name: Tile(x.name, passed_as(x.dtype)) for x in loops.numbers}
        self.results: dict[Expr, Expr] = {}
        """The value of each reduction and scan that has been computed."""
        self._coordinates: dict[int, Expr] = {}
        self._inside: dict[int, Expr] = {}

    def integer(self, name: str) -> Expr:
        """A run-time integer, which becomes an argument of the kernel."""
        return self.scalars.setdefault(name, Tile(name, self.index)).value

    def finish(self, *, fuses_multiply_add: bool = False) -> Kernel:
        read = frozenset().union(*(statement.reads for statement in self.block))
        return Kernel(
            "generated",
            (*self.buffers, *[ERRORS] * bool(self.loops.faults)),
            tuple(scalar for scalar in self.scalars.values() if scalar in read),
            self.block,
            fuses_multiply_add=fuses_multiply_add,
            is_tiny=self.schedule.is_tiny,
        )

    # Positions

    def enter(self, name: str, tiling: Tiling, axis: Axis, number: Expr) -> Expr:
        """Moves to tile `number` along an axis. Returns which of its positions exist.

        The arguments that this needs are `name` followed by `_total`, `_step` or `_across`.
        """
        sizes = [self.integer(self.loops.sizes[dim]) for dim in tiling.dims]
        lane = axis.coordinate.to(self.index)
        if tiling.flat:
            position = number * tiling.block + lane
            coordinates, inside = (
                _unravel(position, sizes),
                position < self.integer(f"{name}_total"),
            )
        else:
            step, across = self.integer(f"{name}_step"), self.integer(f"{name}_across")
            *leading, last = _unravel(number, [*sizes[:-1], across])
            coordinates = [*leading, last * step + lane]
            inside = lane < minimum(step, sizes[-1] - last * step)
        if tiling.block == 1:
            inside = TRUE
        (inside,) = substitute([inside], {})
        self._coordinates.update(zip(tiling.dims, coordinates, strict=True))
        self._inside.update(dict.fromkeys(tiling.dims, inside))
        return inside

    def _offset(self, operand: Operand) -> Expr:
        terms = [
            self._coordinates[dim] * (1 if step == 1 else self.integer(str(step)))
            for dim, step in enumerate(operand.steps)
            if step and dim in self._coordinates
        ]
        return reduce(Expr.__add__, terms, literal(0, self.index))

    def _mask(self, operand: Operand, *roots: Expr) -> Expr:
        """Along the axes that an access moves on. Along any other, some position does exist."""
        moving = set(axes_of(self._offset(operand), *roots))
        return all_of(x for x in self._inside.values() if moving.issuperset(axes_of(x)))

    # Values

    def values(self, *roots: Expr) -> tuple[Expr, ...]:
        """Expressions of the loops, at the current positions."""
        return substitute(rewrite(substitute(roots, self.results), self._bind), {})

    def _bind(self, node: Expr) -> Expr:
        match node.kind:
            case "number":
                return self.scalars[node.value].value.to(node.dtype)
            case "size":
                return self.integer(node.value).to(node.dtype)
            case "index":
                return self._offset(self.loops.by_name[node.value]).to(node.dtype)
            case "input" | "fetch":
                operand = self.loops.by_name[node.value]
                offset = self._offset(operand)
                offset = offset + node.args[0].to(self.index) if node.args else offset
                mask = all_of([self._mask(operand, *node.args), *node.args[1:]])
                return load(buffer(operand.name), offset, node.dtype, mask)
        return node

    # Effects

    def report(self, faults: Iterable[described.Fault], rank: int) -> None:
        for fault in faults:
            (condition,) = self.values(fault.condition)
            moving = axes_of(condition)
            inside = (x for x in self._inside.values() if set(moving).issuperset(axes_of(x)))
            code = self.integer(fault.code).to(DataType.int32)
            report = store(
                buffer(ERRORS.name), literal(0, self.index), code, all_of([*inside, condition])
            )
            self.add(Store(shape_of(moving, rank), (report,)))

    def accesses(self, stores: Iterable[described.Store], mask: Expr) -> tuple[Expr, ...]:
        """The `store` nodes for the current positions."""
        found = []
        for operand, value, shift, own_mask, _ in stores:
            offset = self._offset(operand)
            if shift is not None:
                offset = offset + self.values(shift)[0].to(self.index)
            masks = [mask] if own_mask is None else [mask, *self.values(own_mask)]
            found.append(store(buffer(operand.name), offset, self.values(value)[0], all_of(masks)))
        return tuple(found)

    def write(self, stores: Sequence[described.Store], shape: Shape, mask: Expr) -> None:
        accesses = self.accesses(stores, mask)
        if stores and stores[0].accumulate:
            self.add(Atomic(shape, "add", accesses[0], exclusive=not self.schedule.uses_atomics))
        elif stores:
            self.add(Store(shape, accesses))


def _unravel(position: Expr, sizes: Sequence[Expr]) -> list[Expr]:
    """The row-major coordinates of a position. The outermost size does not matter."""
    coordinates = []
    for size in sizes[:0:-1]:
        coordinates.append(fmod(position, size))
        position = trunc_divide(position, size)
    return [position, *reversed(coordinates)] if sizes else []
