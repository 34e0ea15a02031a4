"""Softmax and the norms on our written kernels. What they decline, generated kernels run."""

from __future__ import annotations

from phisdk.core.meta import TensorMeta
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.kernel import Launch
from phisdk.triton.library import KERNEL_FLOATS
from phisdk.triton.library.binding import bind_planner
from phisdk_kernels import plan_norm, plan_norm_backward, plan_softmax, plan_softmax_backward


def holds_kernel_floats(ctx: KernelContext) -> bool:
    metas = (*ctx.outputs, *ctx.tensors.values())
    return bool(ctx.inputs[0].ndim) and all(meta.dtype in KERNEL_FLOATS for meta in metas)


def softmax(ctx: KernelContext) -> Launch:
    log, safe = ctx.op.name == "log_softmax", ctx.op.name == "safe_softmax"
    return bind_planner(ctx, plan_softmax, range(2), dim=ctx.attrs["dim"], log=log, safe=safe)


def softmax_backward(ctx: KernelContext) -> Launch:
    log = ctx.op.name == "log_softmax_backward"
    return bind_planner(ctx, plan_softmax_backward, range(3), dim=ctx.attrs["dim"], log=log)


def has_dense_rows(ctx: KernelContext) -> bool:
    """Parameters and statistics are contiguous, and so is each row of the other tensors."""
    axes = len(ctx.attrs["normalized_shape"])

    def row(meta: TensorMeta) -> TensorMeta:
        return meta.view(meta.shape[-axes:], meta.strides[-axes:])

    metas = [row(ctx.outputs[0]), *ctx.outputs[1:]]
    metas += [row(meta) if param.name in ("x", "grad") else meta for _, param, meta in ctx.slots()]
    return holds_kernel_floats(ctx) and all(meta.is_contiguous for meta in metas)


def norm(ctx: KernelContext) -> Launch:
    x, center = len(ctx.outputs), ctx.op.name != "rms_norm"
    statistics = (1, 2) if x > 1 else (None, None)
    positions = (0, x, x + 1, x + 2 if center else None, None, None, *statistics)
    axes = len(ctx.attrs["normalized_shape"])
    return bind_planner(ctx, plan_norm, positions, eps=ctx.attrs["eps"], center=center, axes=axes)


def norm_backward(ctx: KernelContext) -> Launch:
    dx, dweight, dbias, dy, x, mean, rstd, weight = range(8)
    positions = (dx, dweight, dbias, dy, x, weight, mean, rstd, None)
    return bind_planner(ctx, plan_norm_backward, positions, axes=len(ctx.attrs["normalized_shape"]))
