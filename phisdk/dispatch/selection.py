"""The one order in which a way to run a call is chosen, eager and compiled alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from phisdk.core.dtype import DataType, wider_types
from phisdk.core.errors import DTypeError, NoKernelError
from phisdk.core.layout import DataLayout
from phisdk.core.place import CPU
from phisdk.dispatch.config import Mode
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.discovery import get_backend
from phisdk.dispatch.fallback import FORCED
from phisdk.dispatch.kernel import Kernel, KernelKey
from phisdk.dispatch.params import Role
from phisdk.dispatch.tracing import placeholder, tracing

Route = Literal["allocate", "move", "kernel", "rewrite", "decomposition", "trivial", "fallback"]


@dataclass
class Choice:
    """How a call runs.

    - `allocate`: there is nothing to compute.
    - `move`: a copy between places, or of raw bytes.
    - `kernel`: `kernel`, in `dtype`.
    - `rewrite` and `decomposition`: `function`, which calls other ops.
    - `trivial`: an input is empty, so the reference works out the constant result.
    - `fallback`: the CPU, for `reason`.
    """

    route: Route
    kernel: Kernel | None = None
    dtype: DataType | None = None
    function: Callable[..., Any] | None = None
    reason: str = ""
    passed_over: list[tuple[str, str]] = field(default_factory=list)


def select(ctx: KernelContext, mode: Mode | None = None) -> Choice:
    choice: Choice | None = vars(ctx).get("choice")
    if choice is None:
        choice = vars(ctx)["choice"] = _choose(ctx)
    forcible = choice.route in ("kernel", "decomposition") and ctx.place is not CPU
    if mode and forcible and mode.forces(ctx.op.name, ctx.op.computes):
        return Choice("fallback", reason=FORCED)
    return choice


def _choose(ctx: KernelContext) -> Choice:
    op = ctx.op
    written = [*ctx.outputs, *(ctx.inputs[slot] for slot in ctx.mutated)]
    if not op.initializes or not any(meta.numel for meta in written):
        return Choice("allocate")
    for applies, function in op.rewrites:
        if applies(ctx):
            return Choice("rewrite", function=function)
    if ctx.place is not CPU and not all(meta.numel for meta in ctx.tensors.values()):
        return Choice("trivial")
    source = ctx.tensors.get(0) if op.name == "copy" else None
    if source and source.place is not ctx.place:
        return Choice("move")

    passed_over: list[tuple[str, str]] = []
    for kernel, dtype in _candidates(ctx):
        if objection := _objection(ctx, kernel):
            passed_over.append((kernel.name, objection))
        else:
            return Choice("kernel", kernel, dtype, passed_over=passed_over)
    if source and source.is_dense and source is ctx.outputs[0]:
        return Choice("move")

    if op.decomposition and not (op.primitive and all(map(ctx.is_default, op.extras))):
        obstacle = "" if ctx.place is CPU else _obstacle(ctx, op.decomposition)
        if not obstacle:
            return Choice("decomposition", function=op.decomposition, passed_over=passed_over)
        passed_over.append(("its decomposition", obstacle))
    reason = _describe_failure(ctx, passed_over)
    if ctx.place is CPU:
        raise NoKernelError(f"{op}: {reason}")
    return Choice("fallback", reason=reason, passed_over=passed_over)


def _candidates(ctx: KernelContext) -> Iterator[tuple[Kernel, DataType]]:
    """Exact keys, then a layout change, then a widening cast. Nothing narrows."""
    backend = get_backend(ctx.place)
    named = backend.kernels(ctx.op)
    general = backend.kernels(None) if ctx.op.formula else []
    layout = next((meta.layout for meta in ctx.tensors.values()), DataLayout.NCHW)
    # A written kernel outranks a generated one, even at the price of a layout change.
    named = sorted(named, key=lambda k: (k.generated, k.layout not in (layout, DataLayout.ANY)))
    stored = backend.stores(ctx.runtime)
    if named and _would_round_a_number(ctx):
        wide = ctx.dtype.compute
        yield from ((kernel, ctx.dtype) for kernel in general if ctx.dtype in kernel.dtypes)
        yield from ((kernel, wide) for kernel in named if wide in kernel.dtypes and wide in stored)
        general = []
    yield from ((kernel, ctx.dtype) for kernel in named + general if ctx.dtype in kernel.dtypes)
    for wider in wider_types(ctx.dtype):
        if wider in stored:
            yield from (
                (k, wider) for k in named if wider in k.dtypes and ctx.dtype not in k.dtypes
            )


def _would_round_a_number(ctx: KernelContext) -> bool:
    """A written kernel gets `1e5` as a tensor of its dtype, but arithmetic keeps its precision."""
    is_narrow = ctx.dtype.compute is not ctx.dtype and ctx.result_dtypes == (ctx.dtype,)
    operands = (meta for _, param, meta in ctx.slots() if param.role is Role.OPERAND)
    return ctx.op.pointwise and is_narrow and any(meta.is_number for meta in operands)


def _objection(ctx: KernelContext, kernel: Kernel) -> str:
    if kernel.op is None or ctx.op.name == "copy":
        for dtype in (*(meta.dtype for meta in ctx.tensors.values()), *ctx.result_dtypes):
            if dtype not in kernel.dtypes or not ctx.device.stores(dtype):
                return f"it does not take {dtype}"
    elif not ctx.device.stores(ctx.dtype):
        return f"the device does not store {ctx.dtype}"
    return kernel.objection(ctx)


class _LeavesDevice(Exception):
    pass


def _obstacle(ctx: KernelContext, function: Callable[..., Any]) -> str:
    """What keeps `function` from running wholly on the device; empty if nothing does."""

    def visit(leaf: KernelContext, *_: Any) -> None:
        choice = select(leaf)
        if choice.route == "fallback":
            raise _LeavesDevice(f"it needs {leaf.op} in {leaf.dtype}")
        if choice.route == "rewrite" and choice.function:
            trace_function(leaf, choice.function)

    stored = get_backend(ctx.place).stores(ctx.runtime)
    for meta in ctx.tensors.values():
        if meta.dtype not in stored:
            return f"the device does not store {meta.dtype}"
    try:
        with tracing(visit):
            trace_function(ctx, function)
    except (_LeavesDevice, DTypeError) as obstacle:
        return str(obstacle)
    return ""


def trace_function(ctx: KernelContext, function: Callable[..., Any]) -> None:
    metas = [
        ctx.tensors[i].at(ctx.place) if i in ctx.tensors else m for i, m in enumerate(ctx.inputs)
    ]
    bind(ctx, function)([placeholder(meta) for meta in metas])


def bind(ctx: KernelContext, function: Callable[..., Any]) -> Callable[..., Any]:
    """A decomposition as a function of flat inputs. One that has a `ctx` parameter gets that."""
    code = function.__code__
    if code.co_varnames[:1] == ("ctx",):
        return lambda flat, **out: function(ctx, *flat, **out)
    return lambda flat, **out: function(**ctx.arguments(flat), **out)


def _describe_failure(ctx: KernelContext, passed_over: list[tuple[str, str]]) -> str:
    backend = get_backend(ctx.place)
    layout = next((meta.layout for meta in ctx.tensors.values()), DataLayout.NCHW)
    keys = dict.fromkeys(str(key) for kernel in backend.kernels(ctx.op) for key in kernel.keys)
    key = str(KernelKey(backend.name, layout, ctx.dtype))
    any_layout = str(KernelKey(backend.name, DataLayout.ANY, ctx.dtype))
    declined = key in keys or any_layout in keys
    parts = [f"every kernel for {key} declines" if declined else f"no kernel takes {key}"]
    parts += [f"{name}: {objection}" for name, objection in passed_over]
    # Where a kernel takes this dtype in any layout, no other key would have helped.
    if keys and any_layout not in keys:
        parts.append(f"the keys that exist are {', '.join(keys)}")
    return "; ".join(parts)
