"""Control flow: branches, calls and loops, and the values that they carry."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from phisdk.core.dtype import DataType
from phisdk.ir.expr import Expr, walk
from phisdk.ir.simplify import simplified, substitute
from phisdk.ir.statements import Assign, Block, Break, For, If, Loop
from phisdk.ir.tiles import Tile, axes_of, literal, sources
from phisdk.ir.unsigned import zero_extended
from phisdk.triton.ttir.elementwise import selected
from phisdk.triton.ttir.parser import BasicBlock, Operation, arguments_in, symbol_in
from phisdk.triton.ttir.translator import Translator, Unsupported, Value, rule

Region = list[BasicBlock]
_TERMINATORS = ("scf.yield", "scf.condition", "cf.br", "cf.cond_br")
_MOST_BRANCHES = 4096


def run_region(translator: Translator, region: Region, args: Sequence[Value] = ()) -> list[Value]:
    """Translates a region, and gives the values with which it ends."""
    return _Walk(translator, region).block(region[0], args)


class _Walk:
    """Early returns leave jumps between blocks. They never form a cycle, so each path is copied."""

    def __init__(self, translator: Translator, region: Region) -> None:
        self.translator, self.visits = translator, 0
        self.blocks = {block.label: block for block in region}

    def block(self, block: BasicBlock, args: Sequence[Value]) -> list[Value]:
        translator, operations = self.translator, block.operations
        self.visits += 1
        if self.visits > _MOST_BRANCHES:
            raise Unsupported(f"its early returns make more than {_MOST_BRANCHES} paths")
        translator.bind(block.arguments, args)
        last = operations[-1] if operations else None
        if not (last and (last.name in _TERMINATORS or last.name.endswith(".return"))):
            translator.run(operations)
            return []
        translator.run(operations[:-1])
        if not last.name.startswith("cf."):
            return translator.read(last.operands)
        jumps = [
            self._jump(label, translator.read(re.findall(r"%[\w.$#-]+", passed)))
            for label, passed in re.findall(r"(\^\w+)(\([^)]*\))?", last.text)
        ]
        if last.name == "cf.br":
            return jumps[0]()
        return _branch(translator, translator.values[last.operands[0]].expr, *jumps)

    def _jump(self, label: str, args: Sequence[Value]) -> Callable[[], list[Value]]:
        return lambda: self.block(self.blocks[label], args)


def _branch(
    translator: Translator, condition: Expr, *arms: Callable[[], list[Value]]
) -> list[Value]:
    blocks: list[Block] = [[], []]
    results = []
    for block, arm in zip(blocks, arms, strict=True):
        with translator.into(block):
            results.append(arm())
    pairs = list(zip(*results, strict=True))
    if not any(blocks) and not any(chosen.shape for chosen, _ in pairs):
        return [selected(condition, chosen, other) for chosen, other in pairs]

    def merged(parts: Sequence[Expr], like: Value) -> Expr:
        is_known = parts[0] is parts[1] and not any(x.writes & sources(parts[0]) for x in blocks[0])
        if is_known:
            return parts[0]
        tile = translator.tile(parts[0].dtype, like.shape if axes_of(*parts) else ())
        for block, part in zip(blocks, parts, strict=True):
            block.append(Assign(tile, simplified(part)))
        return tile.value

    values = [
        Value(x.type, merged([x.expr, y.expr], x), merged([x.base, y.base], x)) for x, y in pairs
    ]
    translator.add(If(condition, *blocks))
    return values


@rule("scf.if")
def _if(translator: Translator, operation: Operation, condition: Value) -> list[Value]:
    then, otherwise = (*operation.regions, [BasicBlock()])[:2]
    return _branch(
        translator,
        condition.expr,
        lambda: run_region(translator, then),
        lambda: run_region(translator, otherwise),
    )


@rule("tt.func")
def _function(translator: Translator, function: Operation, *args: Value) -> list[Value]:
    outside, translator.values = translator.values, {}
    translator.bind(arguments_in(function.text), args)
    results = run_region(translator, function.regions[0])
    translator.values = outside
    return results


@rule("tt.call")
def _call(translator: Translator, operation: Operation, *args: Value) -> list[Value]:
    return _function(translator, translator.module.functions[symbol_in(operation)], *args)


# Loops


class _Carry(enum.IntEnum):
    """How much of a value changes from one turn to the next."""

    SHIFT = 0
    """The same amount is added at every position, so a scalar is carried."""
    VALUE = 1
    BASE = 2
    """A pointer moves to another buffer."""


class _Carried(NamedTuple):
    value: Value
    """As the loop's body sees it."""
    how: _Carry
    variable: Tile
    base: Tile | None


def _shift(new: Expr, old: Expr) -> Expr | None:
    """`new - old`, if that is the same at every position."""
    shift = literal(0, old.dtype)
    while new is not old:
        if new.kind not in ("add", "sub"):
            return None
        rest, step = new.args
        if new.kind == "add" and axes_of(step):
            rest, step = step, rest
        if axes_of(step):
            return None
        new, shift = rest, Expr(new.kind, old.dtype, (shift, step))
    return shift


def _enter(translator: Translator, first: Value, how: _Carry) -> _Carried:
    if how is _Carry.SHIFT:
        variable = translator.assign(literal(0, first.expr.dtype))
        return _Carried(first.holding(first.expr + variable.value), how, variable, None)
    variable = translator.assign(first.expr, first.shape)
    base = translator.assign(first.base, first.shape) if how is _Carry.BASE else None
    return _Carried(
        Value(first.type, variable.value, base.value if base else first.base), how, variable, base
    )


def _needed(carried: _Carried, new: Value) -> _Carry:
    if new.base is not carried.value.base:
        return _Carry.BASE
    return _Carry.VALUE if _shift(new.expr, carried.value.expr) is None else _Carry.SHIFT


def _update(translator: Translator, carried: Sequence[_Carried], values: Sequence[Value]) -> None:
    """All at once: a value that reads what another replaces is computed aside first."""
    updates: dict[Tile, Expr] = {}
    for (old, how, variable, base), new in zip(carried, values, strict=True):
        shift = _shift(new.expr, old.expr) if how is _Carry.SHIFT else None
        updates[variable] = new.expr if shift is None else variable.value + shift
        if base:
            updates[base] = new.base
    for target, value in updates.items():
        reads = (x for x in walk([value]) if x.kind == "element" and x.value in updates)
        if any(read is not target.value for read in reads):
            updates[target] = translator.assign(value, target.shape).value
    for target in sorted(updates, key=lambda tile: -tile.size):
        if updates[target] is not target.value:
            translator.add(Assign(target, updates[target]))


def _carrying(
    translator: Translator, firsts: Sequence[Value], turn: Callable[[list[Value]], list[Value]]
) -> tuple[Block, list[_Carried]]:
    """A loop's body. It is tried with as little carried as possible, until that is enough."""
    is_index = [x.shape and x.expr.dtype in (DataType.int32, DataType.int64) for x in firsts]
    hows = [_Carry.SHIFT if index else _Carry.VALUE for index in is_index]
    while True:
        with translator.into([]) as before:
            carried = [_enter(translator, x, how) for x, how in zip(firsts, hows, strict=True)]
        with translator.into([]) as body:
            values = turn([x.value for x in carried])
            needed = [max(x.how, _needed(x, new)) for x, new in zip(carried, values, strict=True)]
            if needed == hows:
                _update(translator, carried, values)
                break
        hows = needed
    translator.block += before
    return body, carried


def _header(translator: Translator, operation: Operation) -> tuple[list[str], list[Value]]:
    """The names that a loop's header binds, and their first values."""
    pairs = re.findall(r"(%[\w.$-]+) = (%[\w.$#-]+)", operation.text)
    return [name for name, _ in pairs], translator.read(first for _, first in pairs)


@rule("scf.for")
def _for(translator: Translator, operation: Operation) -> list[Value]:
    (counter_name, *names), (start, *firsts) = _header(translator, operation)
    limits = [x.expr for x in translator.read(operation.operands[1:4])]
    is_unsigned = operation.keyword == "unsigned"
    limits = [
        zero_extended(x, DataType.int64) if is_unsigned else x.to(DataType.int64) for x in limits
    ]
    counter = translator.tile(DataType.int64)

    def turn(values: list[Value]) -> list[Value]:
        count = start.holding(counter.value.to(start.expr.dtype))
        translator.bind([counter_name, *names], [count, *values])
        return run_region(translator, operation.regions[0])

    body, carried = _carrying(translator, firsts, turn)
    translator.add(For(counter, limits[0], limits[1], limits[2], body))
    # Copies, so that no expression means one thing inside the loop and another after it.
    copies = {
        tile.value: translator.assign(tile.value, tile.shape).value
        for x in carried
        for tile in (x.variable, x.base)
        if tile
    }
    return [Value(x.value.type, *substitute([x.value.expr, x.value.base], copies)) for x in carried]


@rule("scf.while")
def _while(translator: Translator, operation: Operation) -> list[Value]:
    names, firsts = _header(translator, operation)
    results: list[Value] = []

    def turn(values: list[Value]) -> list[Value]:
        translator.bind(names, values)
        condition, *passed = run_region(translator, operation.regions[0])
        with translator.when(~condition.expr):
            results[:] = [_copied(translator, x) for x in passed]
            translator.add(Break())
        return run_region(translator, operation.regions[1], passed)

    translator.add(Loop(_carrying(translator, firsts, turn)[0]))
    return results


def _copied(translator: Translator, x: Value) -> Value:
    base = translator.assign(x.base, x.shape).value if sources(x.base) else x.base
    return Value(x.type, translator.assign(x.expr, x.shape).value, base)
