"""The warm path: straight-line code that allocates the outputs and launches one kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from phisdk.core.errors import InvalidArgumentError, KernelError, PreconditionError
from phisdk.core.observers import Event, report
from phisdk.core.tensor import Tensor
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.kernel import Kernel, Launch

Runner = Callable[..., Any]
"""Called with a call's flat inputs, then any supplied outputs. Returns what the op returns."""


def build_launch(ctx: KernelContext, kernel: Kernel, observed: bool = False) -> Launch:
    """The kernel, bound to this signature. On an `ArrayDevice` it takes arrays."""
    try:
        launch = kernel.build(ctx)
    except Exception as error:
        doing = f"building kernel {kernel.name} for {ctx.op}"
        raise ctx.runtime.failure(doing, error, KernelError)  # noqa: B904
    if not observed:
        return launch
    event = partial(Event, "launch", ctx.op.name, ctx.place, kernel.name, context=ctx)
    return lambda *data: report(event(), launch, *data)


def kernel_runner(ctx: KernelContext, kernel: Kernel, observed: bool) -> Runner:
    """Runs `kernel` on arguments that are already as it wants them."""
    runtime, arrays = ctx.runtime, ctx.runtime.arrays

    def fail(error: Exception, inputs: Sequence[Any]) -> Exception:
        return launch_failure(ctx, kernel, error, inputs)

    def access(slot: int, meta: Any) -> str:
        if slot in ctx.tensors:
            return ".array" if arrays else ""
        return "" if meta is None or meta.is_number else ".meta"

    accesses = tuple(access(slot, meta) for slot, meta in enumerate(ctx.inputs))
    factory = _factory(accesses, len(ctx.outputs), ctx.mutated, ctx.has_out, bool(arrays))
    if arrays and not ctx.has_out:
        allocators = [arrays.allocator(meta) for meta in ctx.outputs]
    else:
        allocators = [partial(runtime.allocate, meta.nbytes) for meta in ctx.outputs]
    return factory(build_launch(ctx, kernel, observed), runtime, fail, *ctx.outputs, *allocators)


def launch_failure(
    ctx: KernelContext, kernel: Kernel, error: Exception, inputs: Sequence[Any] = ()
) -> Exception:
    for value in inputs:
        if isinstance(value, Tensor) and not value.is_initialized:
            return PreconditionError(f"{ctx.op}: {value.meta} is uninitialised")
        if type(value) is int and not -(2**63) <= value < 2**63:
            return InvalidArgumentError(f"{ctx.op}: {value} does not fit in int64")
    return ctx.runtime.failure(f"{ctx.op} (kernel {kernel.name})", error, KernelError)


@lru_cache(maxsize=1024)
def _factory(
    accesses: tuple[str, ...], outputs: int, mutated: tuple[int, ...], has_out: bool, arrays: bool
) -> Callable[..., Runner]:
    """Source for one shape of call. Loops and helper calls would triple the cost of a small op."""
    xs = [f"x{slot}" for slot in range(len(accesses))]
    outs = [f"out{i}" for i in range(outputs)]
    body = []
    for name in [xs[slot] for slot in mutated] + (outs if has_out else []):
        body += [f"if {name}._storage is not runtime:", f"    {name}._storage.touch()"]
    for i, out in enumerate([] if has_out else outs):
        body += [f"{out} = new(Tensor)", f"{out}.meta = meta{i}", f"{out}.offset = 0"]
        if arrays:
            body += [
                f"{out}._storage = runtime",
                "try:",
                f"    {out}.array = allocate{i}()",
                "except Exception:",
                f"    {out}.array = runtime.retrying(meta{i}.nbytes, allocate{i})",
            ]
        else:
            body += [f"{out}._storage = allocate{i}()", f"{out}.array = None"]
    data = [out + (".array" if arrays else "") for out in outs]
    data += [x + access for x, access in zip(xs, accesses, strict=True)]
    body += [
        "try:",
        f"    launch({', '.join(data)})",
        "except Exception as error:",
        f"    raise fail(error, [{', '.join(xs)}])",
        f"return {', '.join(outs) or xs[mutated[0]]}",
    ]
    bound = [f"{name}{i}" for name in ("meta", "allocate") for i in range(outputs)]
    lines = [
        f"def factory({', '.join(['launch', 'runtime', 'fail', *bound])}):",
        f"    def run({', '.join(xs + (outs if has_out else []))}):",
        *(f"        {line}" for line in body),
        "    return run",
    ]
    namespace: dict[str, Any] = {"new": object.__new__, "Tensor": Tensor}
    exec(compile("\n".join(lines), "<phisdk launch>", "exec"), namespace)
    return namespace["factory"]
