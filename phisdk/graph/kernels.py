"""What selection and PrepareData say of a node, asked once for each context."""

from __future__ import annotations

from functools import lru_cache

from phisdk.dispatch.config import Mode
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.kernel import Kernel, Launch
from phisdk.dispatch.launcher import build_launch
from phisdk.dispatch.planner import preparation
from phisdk.dispatch.selection import select


def direct_kernel(ctx: KernelContext, mode: Mode) -> Kernel | None:
    """The kernel that takes this call's arguments just as they are, if there is one."""
    kernel = select(ctx, mode).kernel
    return kernel if kernel and _needs_nothing(ctx) else None


@lru_cache(maxsize=8192)
def _needs_nothing(ctx: KernelContext) -> bool:
    choice = select(ctx)
    if choice.kernel and choice.kernel.op is None:
        # A formula's kernel takes any strides and dtypes, which spares the long way round.
        here = all(meta.place is ctx.place for meta in ctx.tensors.values())
        if here and ctx.result_dtypes == tuple(meta.dtype for meta in ctx.outputs):
            return True
    prepared = preparation(ctx, choice)
    return not prepared.steps and prepared.inner is ctx


@lru_cache(maxsize=8192)
def launch_for(ctx: KernelContext, kernel: Kernel) -> Launch:
    return build_launch(ctx, kernel)
