"""Any formula as straight-line NumPy code."""

from __future__ import annotations

import contextvars
import math
from functools import partial
from typing import Any

import numpy as np

from phisdk.plugin import DataType, Expr, Formula, KernelContext, Launch, host_number, scalar
from phisdk_cpu.intrinsics import function_for

QUIET = contextvars.Context()
"""Overflow and NaN are results, not warnings. Entering a copy is far cheaper than `errstate`."""
QUIET.run(np.seterr, all="ignore")

_REDUCERS = {"sum": np.add, "prod": np.multiply, "amax": np.maximum, "amin": np.minimum}


def _cast(dtype: DataType, x: Any) -> Any:
    x = np.asarray(x)
    if x.dtype.kind == "c" and not dtype.is_complex and dtype is not DataType.bool:
        x = x.real
    return x.astype(dtype.numpy)


def _reduce(node: Expr, formula: Formula, x: Any) -> Any:
    low, high = node.dtype.limits
    initial = {"sum": 0, "prod": 1, "amax": low, "amin": high}[node.kind]
    # NumPy adds pairwise only along the innermost axis.
    wide = np.float64 if node.kind == "sum" and node.dtype is DataType.float32 else node.dtype.numpy
    x = np.broadcast_to(x, formula.shape)
    total = _REDUCERS[node.kind].reduce(x, formula.axes, wide, keepdims=True, initial=initial)
    return total.astype(node.dtype.numpy, copy=False)


def _index(dims: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    sizes = [size if dim in dims else 1 for dim, size in enumerate(shape)]
    return np.arange(math.prod(sizes)).reshape(sizes)


def _step(node: Expr, formula: Formula) -> Any:
    match node.kind:
        case "number":
            return partial(host_number, dtype=node.dtype)
        case "const":
            return partial(np.array, node.value, node.dtype.numpy)
        case "size":
            return partial(np.array, math.prod(formula.shape[dim] for dim in node.value))
        case "index":
            return partial(_index, node.value, formula.shape)
        case "cast":
            return partial(_cast, node.dtype)
        case kind if kind in _REDUCERS:
            return partial(_reduce, node, formula)
    return function_for(node)


def build(ctx: KernelContext) -> Launch:
    formula: Formula = ctx.formula
    names: dict[Expr, str] = {}
    scope: dict[str, Any] = {}
    lines = []
    for i, node in enumerate(scalar.walk(formula.outputs)):
        names[node] = f"x{node.value}" if node.kind == "input" else f"t{i}"
        if node.kind != "input":
            scope[f"f{i}"] = _step(node, formula)
            args = [f"x{node.value}"] if node.kind == "number" else [names[a] for a in node.args]
            lines.append(f"t{i} = f{i}({', '.join(args)})")
    for i, (node, meta) in enumerate(zip(formula.outputs, ctx.outputs, strict=True)):
        kept = [":" if d not in formula.axes else "None" for d in range(len(formula.shape))]
        target = f"out{i}" if meta.ndim == len(formula.shape) else f"out{i}[{', '.join(kept)}]"
        lines.append(f"{target}[...] = {names[node]}")
    params = [f"out{i}" for i in range(len(ctx.outputs))] + [
        f"x{i}" for i in range(len(ctx.inputs))
    ]
    exec("\n    ".join([f"def run({', '.join(params)}):", *lines]), scope)
    run = scope["run"]
    return lambda *data: QUIET.copy().run(run, *data)
