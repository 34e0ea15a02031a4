"""Rotary embedding and gated activations."""

from __future__ import annotations

from phisdk.core import shapes
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.kernel import Launch
from phisdk.triton.library.binding import bind_planner
from phisdk.triton.library.rows import holds_kernel_floats
from phisdk_kernels import plan_gated, plan_rotary

_SHORTEST_RUN = 512


def rotary(ctx: KernelContext) -> Launch:
    return bind_planner(ctx, plan_rotary, range(4), interleaved=ctx.attrs["interleaved"])


def has_long_runs(ctx: KernelContext) -> bool:
    """A program takes part of one run, so short runs would leave most of its lanes idle."""
    metas = (*ctx.outputs, *ctx.inputs)
    if any(meta.is_number or meta.shape != metas[0].shape for meta in metas):
        return False
    sizes, _ = shapes.collapse(metas[0].shape, *(meta.strides for meta in metas))
    return holds_kernel_floats(ctx) and (len(sizes) < 2 or sizes[-1] >= _SHORTEST_RUN)


def gated(ctx: KernelContext) -> Launch:
    return bind_planner(ctx, plan_gated, range(3), activation=ctx.attrs["activation"])
