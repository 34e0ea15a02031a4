"""The warm path: straight-line code that allocates the outputs and launches one kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from phisdk.core.errors import InvalidArgumentError, KernelError, PreconditionError
from phisdk.core.meta import NUMBERS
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
    """Runs `kernel` on arguments that are already as it wants them.

    A launch on arrays may have `allocates` set. It is then given None for its one output, and
    returns a new array with that output's strides, which is quicker for small ones.
    """
    runtime, arrays = ctx.runtime, ctx.runtime.arrays

    def fail(error: Exception, inputs: Sequence[Any]) -> Exception:
        return launch_failure(ctx, kernel, error, inputs)

    def access(slot: int, meta: Any) -> str:
        if slot in ctx.tensors:
            return ".array" if arrays else ""
        return "" if meta is None or meta.is_number else ".meta"

    launch = build_launch(ctx, kernel, observed)
    if ctx.has_out:
        outputs = "given"
    elif arrays:
        outputs = "returned" if getattr(launch, "allocates", False) else "arrays"
    else:
        outputs = "storages"
    allocators = [
        arrays.allocator(meta) if arrays else partial(runtime.allocate, meta.nbytes)
        for meta in ctx.outputs
    ]
    accesses = tuple(access(slot, meta) for slot, meta in enumerate(ctx.inputs))
    integers = tuple(slot for slot, meta in enumerate(ctx.inputs) if meta is NUMBERS[int])
    factory = _factory(accesses, integers, ctx.mutated, len(ctx.outputs), outputs, bool(arrays))
    return factory(launch, runtime, fail, *ctx.outputs, *allocators)


def launch_failure(
    ctx: KernelContext, kernel: Kernel, error: Exception, inputs: Sequence[Any] = ()
) -> Exception:
    for value in inputs:
        if isinstance(value, Tensor) and not value.is_initialized:
            return PreconditionError(f"{ctx.op}: {value.meta} is uninitialised")
        if type(value) is int and not -(2**63) <= value < 2**63:
            return InvalidArgumentError(f"{ctx.op}: {value} does not fit in int64")
    return ctx.runtime.failure(f"{ctx.op} (kernel {kernel.name})", error, KernelError)


_TENSOR = """\
out{i} = new(Tensor)
out{i}.meta = meta{i}
out{i}.offset = 0
"""
_OUTPUT = {
    "given": "",
    "returned": _TENSOR + "out{i}._storage = runtime",
    "storages": _TENSOR + "out{i}._storage = allocate{i}()\nout{i}.array = None",
    "arrays": _TENSOR
    + """\
out{i}._storage = runtime
try:
    out{i}.array = allocate{i}()
except Exception:
    out{i}.array = runtime.retrying(meta{i}.nbytes, allocate{i})""",
}


@lru_cache(maxsize=1024)
def _factory(
    accesses: tuple[str, ...],
    integers: tuple[int, ...],
    mutated: tuple[int, ...],
    count: int,
    outputs: str,
    arrays: bool,
) -> Callable[..., Runner]:
    """Source for one shape of call. Loops and helper calls would triple the cost of a small op."""
    xs = [f"x{slot}" for slot in range(len(accesses))]
    outs = [f"out{i}" for i in range(count)]
    given = outs if outputs == "given" else []
    failure = f"    raise fail({{}}, [{', '.join(xs)}])"
    body = []
    for slot in integers:
        body += [f"if not -2**63 <= x{slot} < 2**63:", failure.format("OverflowError()")]
    for name in [xs[slot] for slot in mutated] + given:
        body += [f"if {name}._storage is not runtime:", f"    {name}._storage.touch()"]
    for i in range(count):
        body += _OUTPUT[outputs].format(i=i).splitlines()
    inputs = [x + access for x, access in zip(xs, accesses, strict=True)]
    if outputs == "returned":
        call = f"out0.array = launch({', '.join(['None', *inputs])})"
    else:
        call = f"launch({', '.join([out + '.array' * arrays for out in outs] + inputs)})"
    body += ["try:", f"    {call}", "except Exception as error:", failure.format("error")]
    bound = [f"{name}{i}" for name in ("meta", "allocate") for i in range(count)]
    lines = [
        f"def factory({', '.join(['launch', 'runtime', 'fail', *bound])}):",
        f"    def run({', '.join(xs + given)}):",
        *(f"        {line}" for line in body),
        f"        return {', '.join(outs) or xs[mutated[0]]}",
        "    return run",
    ]
    namespace: dict[str, Any] = {"new": object.__new__, "Tensor": Tensor}
    exec(compile("\n".join(lines), "<phisdk launch>", "exec"), namespace)
    return namespace["factory"]
