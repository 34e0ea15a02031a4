"""From a call's metas to its context: validation, outputs and placement."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from phisdk.core.dtype import DataType
from phisdk.core.errors import DTypeError, InvalidArgumentError, OverlapError, PhiError
from phisdk.core.meta import NUMBERS, TensorMeta
from phisdk.core.place import CPU, Place
from phisdk.core.shapes import wrap_dim
from phisdk.core.tensor import Tensor
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.discovery import get_backend, get_runtime
from phisdk.dispatch.op import Op, Result
from phisdk.dispatch.tracing import placeholder, tracing


def meta_of(value: Any) -> TensorMeta | None:
    if isinstance(value, Tensor):
        return value.meta
    return value if value is None or isinstance(value, TensorMeta) else NUMBERS[type(value)]


def flatten(op: Op, arguments: dict[str, Any]) -> tuple[list[Any], tuple[range, ...]]:
    """The op's inputs in one list, and the range that each argument owns."""
    flat: list[Any] = []
    ranges = []
    for param in op.inputs:
        start = len(flat)
        flat += arguments[param.name] if param.is_list else [arguments[param.name]]
        ranges.append(range(start, len(flat)))
    return flat, tuple(ranges)


def infer(op: Op, arguments: dict[str, Any], outs: Sequence[Any] = ()) -> KernelContext:
    """The context of a call. `arguments` are clean and complete; tensors may be given as metas."""
    flat, ranges = flatten(op, arguments)
    attrs = {param.name: arguments[param.name] for param in op.attrs}
    metas = tuple(map(meta_of, flat))
    ctx = KernelContext(op, get_runtime(CPU), DataType.float32, metas, ranges, attrs, ())
    try:
        _complete(ctx, [meta for meta in map(meta_of, outs) if meta])
    except PhiError as error:
        if error.args and not str(error).startswith(f"{op}: "):
            error.args = (f"{op}: {error}",)
        raise
    return ctx


def _complete(ctx: KernelContext, outs: list[TensorMeta]) -> None:
    written = outs + [ctx.inputs[slot] for slot in ctx.mutated]
    if any(meta.repeats_elements and meta.numel for meta in written):
        raise OverlapError(
            "more than one element of the written-to tensor refers to a single memory location; "
            "clone() it first"
        )
    _wrap_dims(ctx)
    place = written[0].place if written else ctx.attrs.get("place") or _busiest_place(ctx)
    ctx.runtime = get_runtime(place)
    if "place" in ctx.attrs:
        ctx.attrs["place"] = place
    results = _results(ctx)
    ctx.dtype = (results[0].key or results[0].dtype) if results else written[0].dtype
    ctx.result_dtypes = tuple(result.dtype for result in results)
    ctx.has_out = bool(outs)
    ctx.outputs = tuple(outs) or tuple(
        TensorMeta(place, r.dtype, r.shape, r.strides) for r in results
    )
    for out, result in zip(outs, results, strict=bool(outs)):
        if out.shape != result.shape:
            raise InvalidArgumentError(
                f"output with shape {list(out.shape)} doesn't match the result's shape "
                f"{list(result.shape)}"
            )
        if out.dtype.kind < result.dtype.kind:
            raise DTypeError(
                f"result type {result.dtype} can't be cast to the desired output type {out.dtype}"
            )
    for meta in ctx.outputs:
        check_stores(meta.place, meta.dtype)


def check_stores(place: Place, dtype: DataType) -> None:
    stored = get_backend(place).stores(get_runtime(place))
    if dtype not in stored:
        raise DTypeError(f"{place} cannot store {dtype}; it stores {', '.join(map(str, stored))}")


def _busiest_place(ctx: KernelContext) -> Place:
    """A device over the CPU, then the one that holds most bytes, then the lowest name."""
    held: Counter[Place] = Counter()
    for _, _, meta in ctx.slots():
        if meta.place is not CPU:
            held[meta.place] += meta.nbytes
    return min(held, key=lambda place: (-held[place], place), default=CPU)


def _wrap_dims(ctx: KernelContext) -> None:
    rank = next((meta.ndim for _, _, meta in ctx.slots()), 0)
    for param in ctx.op.attrs:
        value = ctx.attrs[param.name]
        if param.type == "Dim" and value is not None:
            ctx.attrs[param.name] = wrap_dim(value, rank)
        elif param.type == "Dims":
            dims = [wrap_dim(dim, rank) for dim in value or range(rank)]
            if len(set(dims)) < len(dims):
                raise InvalidArgumentError(f"a dimension appears more than once in {value}")
            ctx.attrs[param.name] = tuple(sorted(dims)) if rank else ()


def _results(ctx: KernelContext) -> list[Result]:
    op = ctx.op
    if not op.composite:
        results = op.declaration(**ctx.arguments(ctx.inputs))
        return [results] if isinstance(results, Result) else list(results or ())
    here = [meta and (meta if meta.is_number else meta.at(ctx.place)) for meta in ctx.inputs]
    with tracing(lambda *_: None):
        traced = op.declaration(**ctx.arguments([placeholder(meta) for meta in here]))
    tensors = [traced] if isinstance(traced, Tensor) else traced or ()
    return [Result(t.shape, t.dtype, t.meta.like().strides) for t in tensors[: op.output_count]]
