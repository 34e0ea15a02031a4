"""From a call's context to the function that runs every call with that signature."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from phisdk.core.meta import TensorMeta
from phisdk.core.observers import Event, report
from phisdk.core.runtime import HOST
from phisdk.core.tensor import Tensor
from phisdk.dispatch import transforms
from phisdk.dispatch.config import Mode
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.fallback import fall_back
from phisdk.dispatch.launcher import Runner, kernel_runner
from phisdk.dispatch.op import OPS
from phisdk.dispatch.overlap import guard_overlap
from phisdk.dispatch.prepare import Preparation, prepare_for_kernel, prepare_for_place
from phisdk.dispatch.selection import Choice, bind, select
from phisdk.dispatch.tracing import TRACER


def plan(ctx: KernelContext, mode: Mode) -> Runner:
    if mode.tracing:
        return _checking_numbers(ctx, partial(_show_to_tracer, ctx))
    run = guard_overlap(ctx, _runner(ctx, mode))
    return _checking_numbers(ctx, partial(_observed, ctx, run) if mode.observed else run)


def _checking_numbers(ctx: KernelContext, run: Runner) -> Runner:
    """A plan serves any number, so inference cannot check one."""
    checks = [
        (slot, ctx.op.number_checks[param.name])
        for slot, param, meta in ctx.slots()
        if meta.is_number and param.name in ctx.op.number_checks
    ]
    dtype = ctx.dtype

    def checked(*values: Any) -> Any:
        for slot, check in checks:
            check(values[slot], dtype)
        return run(*values)

    return checked if checks else run


def preparation(ctx: KernelContext, choice: Choice) -> Preparation:
    if choice.kernel and choice.dtype:
        return prepare_for_kernel(ctx, choice.kernel, choice.dtype)
    return prepare_for_place(ctx, ctx.runtime if choice.function else HOST)


def movement(ctx: KernelContext) -> transforms.Transform:
    """The steps of a `move`. The last one writes into the output."""
    (source,), (target,) = ctx.inputs, ctx.outputs
    steps = transforms.broadcast(source, target.shape)
    return steps + transforms.assignment(steps[-1].target if steps else source, target)


def _runner(ctx: KernelContext, mode: Mode) -> Runner:
    choice = select(ctx, mode)
    if choice.route == "allocate":
        return lambda *values: _returned(ctx, values, _outputs(ctx, values, Tensor.allocate))
    if choice.route == "move":
        steps = movement(ctx)
        return lambda *values: transforms.apply_into(
            steps, values[0], _outputs(ctx, values, Tensor.allocate)[0]
        )
    prepared = preparation(ctx, choice)
    if choice.kernel:
        return prepared.around(kernel_runner(prepared.inner, choice.kernel, mode.observed))
    if choice.function:
        return prepared.around(_composed(prepared.inner, choice.function))
    on_cpu = prepared.around(_runner(prepared.inner, mode))
    if choice.route == "trivial":
        return on_cpu
    return partial(fall_back, ctx.op.name, ctx.place, choice.reason, on_cpu)


def _outputs(
    ctx: KernelContext, values: Sequence[Any], make: Callable[..., Tensor]
) -> Sequence[Any]:
    if ctx.has_out:
        return values[len(ctx.inputs) :]
    return [make(meta, ctx.runtime) for meta in ctx.outputs]


def _returned(ctx: KernelContext, values: Sequence[Any], outputs: Sequence[Tensor]) -> Any:
    if not outputs:
        return values[ctx.mutated[0]]
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _composed(ctx: KernelContext, function: Callable[..., Any]) -> Runner:
    """Runs a decomposition, and makes its results what inference promised."""
    call, count = bind(ctx, function), len(ctx.inputs)
    if ctx.has_out and "out" in inspect.signature(function).parameters:
        return lambda *values: call(values[:count], out=values[count])

    def run(*values: Any) -> Any:
        result = call(values[:count])
        results = (result if type(result) is tuple else (result,))[: len(ctx.outputs)]
        if ctx.has_out:
            return _returned(ctx, values, list(map(_assign, values[count:], results)))
        taken = [values[slot] for slot in ctx.tensors]
        for meta, made in zip(ctx.outputs, results, strict=True):
            if not _can_hand_over(made, meta, taken):
                made = _assign(Tensor.allocate(meta, ctx.runtime), made)
            taken.append(made if made.meta is meta else made.with_meta(meta))
        return _returned(ctx, values, taken[len(ctx.tensors) :])

    return run


def _assign(target: Tensor, source: Tensor) -> Tensor:
    return OPS["copy"].function(source, target.dtype, out=target)


def _can_hand_over(made: Tensor, meta: TensorMeta, taken: list[Tensor]) -> bool:
    """Whether `made` is laid out as promised, fills its storage and aliases nothing."""
    found = made.meta
    if found is not meta and not (
        (found.place, found.dtype, found.shape) == (meta.place, meta.dtype, meta.shape)
        and found.has_strides(meta.strides)
    ):
        return False
    storage = made.storage
    return storage.nbytes == meta.nbytes and all(t._storage is not storage for t in taken)


def _observed(ctx: KernelContext, run: Runner, *values: Any) -> Any:
    count = len(ctx.inputs)
    event = Event("op", ctx.op.name, ctx.place, context=ctx, inputs=values[:count])
    event.outputs = values[count:]

    def work() -> Any:
        result = run(*values)
        event.outputs = (result if type(result) is tuple else (result,))[: len(ctx.outputs)]
        return result

    return report(event, work)


def _show_to_tracer(ctx: KernelContext, *values: Any) -> Any:
    outputs = _outputs(ctx, values, Tensor.placeholder)
    TRACER.get()(ctx, values[: len(ctx.inputs)], outputs)
    return _returned(ctx, values, outputs)
