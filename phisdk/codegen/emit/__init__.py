"""Writing a scheduled call as kernels on tiles."""

from __future__ import annotations

from collections.abc import Callable

from phisdk.codegen.calls import Call
from phisdk.codegen.emit.launches import calls_for
from phisdk.codegen.emit.sort import sort_calls
from phisdk.codegen.loops import Lowered
from phisdk.codegen.schedule import schedule
from phisdk.codegen.target import Target
from phisdk.dispatch.context import KernelContext


def generate(
    ctx: KernelContext, target: Target, lower: Callable[[KernelContext], Lowered]
) -> list[Call]:
    """The kernel calls that compute a formula, an op in `LOWERED_OPS`, or an `argsort`."""
    if ctx.op.name == "argsort":
        return sort_calls(ctx, target)
    return calls_for(schedule(lower(ctx), target, ctx.has_out))
