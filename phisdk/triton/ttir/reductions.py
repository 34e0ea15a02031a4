"""Reductions and scans with the kernel's own functions, histograms, and dots."""

from __future__ import annotations

import math
from collections.abc import Sequence

from phisdk.core.dtype import DataType
from phisdk.ir.combiners import combiner_for
from phisdk.ir.expr import Expr
from phisdk.ir.statements import Combiner, Dot, Scan
from phisdk.ir.tiles import TRUE, Axis, coordinates, literal, select
from phisdk.triton.ttir.floats import narrowed, widened
from phisdk.triton.ttir.parser import Operation
from phisdk.triton.ttir.structure import run_region
from phisdk.triton.ttir.translator import Translator, Unsupported, Value, rule
from phisdk.triton.ttir.views import seen_at


def _scalar_function(
    translator: Translator, operation: Operation, args: Sequence[Expr]
) -> list[Value]:
    """What the operation's region returns for `args`."""
    (region,) = operation.regions
    kinds = region[0].arguments.values()
    if any(kind.is_pointer for kind in kinds):
        raise Unsupported("a function that combines or maps pointers is not supported")
    with translator.into([]) as statements:
        results = run_region(translator, region, [*map(Value, kinds, args)])
    if statements:
        raise Unsupported("a function that combines or maps values cannot loop or use memory")
    return results


def _combiner(translator: Translator, operation: Operation, values: Sequence[Value]) -> Combiner:
    """One step on narrow floats works in float32, so that only the result is rounded."""
    formal = Combiner.arguments([x.expr.dtype for x in values])
    results = tuple(x.expr for x in _scalar_function(translator, operation, formal))
    dtype, step = results[0].dtype, results[0]
    if len(results) == 1 and step.kind == "cast":
        wide = step.args[0]
        if dtype.compute is wide.dtype and set(wide.args) == {x.to(wide.dtype) for x in formal}:
            dtype, formal = wide.dtype, Combiner.arguments([wide.dtype])
            order = 1 if wide.args[0].args[0].value == 0 else -1
            step = wide.with_args(formal[::order])
            results = (step,)
    if len(results) > 1 or set(step.args) != set(formal):
        return Combiner(results)
    lowest, highest = dtype.limits
    identities = {
        "add": -0.0, "mul": 1, "maximum": lowest, "minimum": highest, "maxnum": math.nan,
        "minnum": math.nan, "bitwise_or": 0, "bitwise_xor": 0, "bitwise_and": -1,
    }  # fmt: skip
    known = (literal(identities[step.kind], dtype),) if step.kind in identities else ()
    return Combiner(results, known)


def _operands(values: Sequence[Value], combiner: Combiner) -> tuple[Expr, ...]:
    return tuple(x.expr.to(y.dtype) for x, y in zip(values, combiner.results, strict=True))


@rule("tt.reduce")
def _reduce(translator: Translator, operation: Operation, *values: Value) -> list[Value]:
    axis, shape = int(operation.attribute("axis")), values[0].shape
    combiner = _combiner(translator, operation, values)
    tiles = translator.reduce(_operands(values, combiner), shape, axis, combiner)
    kept = shape[:axis] + shape[axis + 1 :]
    where = list(coordinates(kept))
    where.insert(axis, literal(0, DataType.int32))
    pairs = zip(values, tiles, strict=True)
    return [
        Value(x.type._replace(shape=kept), tile.at(where).to(x.expr.dtype)) for x, tile in pairs
    ]


@rule("tt.scan")
def _scan(translator: Translator, operation: Operation, *values: Value) -> list[Value]:
    axis, shape = int(operation.attribute("axis")), values[0].shape
    combiner, reverse = _combiner(translator, operation, values), operation.attribute("reverse")
    exprs = _operands(values, combiner)
    tiles = tuple(translator.tile(x.dtype, shape) for x in exprs)
    translator.add(Scan(tiles, shape, axis, exprs, combiner, reverse=reverse == "true"))
    return [x.holding(tile.value.to(x.expr.dtype)) for x, tile in zip(values, tiles, strict=True)]


@rule("tt.map_elementwise")
def _map(translator: Translator, operation: Operation, *values: Value) -> list[Value]:
    """The function takes `pack` neighbours of each operand, and gives as many of each result."""
    pack, shape = int(operation.attribute("pack")), values[0].shape
    *leading, last = coordinates(shape)
    if pack > shape[-1]:
        raise Unsupported("map_elementwise cannot pack more than the last axis holds")
    places = [[*leading, last & -pack | i] if pack > 1 else [*leading, last] for i in range(pack)]
    args = [seen_at(x, shape, where).expr for x in values for where in places]
    scalars = _scalar_function(translator, operation, args)
    results = []
    for first in range(0, len(scalars), pack):
        expr = scalars[first].expr
        for i in range(1, pack):
            expr = select((last & pack - 1).eq(i), scalars[first + i].expr, expr)
        results.append(Value(scalars[first].type._replace(shape=shape), expr))
    return results


@rule("tt.histogram")
def _histogram(
    translator: Translator, operation: Operation, x: Value, mask: Value | None = None
) -> Value:
    kind = operation.type
    bins = Axis(1, kind.shape[0])
    counted = (x.expr.eq(bins.coordinate) & (mask.expr if mask else TRUE)).to(kind.dtype)
    total = combiner_for("sum", kind.dtype)
    (counts,) = translator.reduce([counted], (*x.shape, bins.size), 0, total)
    return Value(kind, counts.at([literal(0, DataType.int32), *coordinates(kind.shape)]))


@rule("tt.dot")
def _dot(translator: Translator, _: Operation, a: Value, b: Value, initial: Value) -> Value:
    """Always at the operands' full precision, whichever of a GPU's shortcuts the kernel allows."""
    shape, dtype = initial.shape, initial.expr.dtype.compute
    *batch, row, column, step = coordinates((*shape, a.shape[-1]))
    left, right = (
        widened(seen_at(x, shape, [*batch, *where]).expr, x.type).to(dtype)
        for x, where in ((a, (row, step)), (b, (step, column)))
    )
    result = translator.tile(dtype, shape)
    translator.add(Dot(result, a.shape[-1], left, right, initial.expr.to(dtype)))
    return initial.holding(narrowed(result.value, initial.type))
