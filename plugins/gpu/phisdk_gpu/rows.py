"""Softmax and the norms on our written kernels. What they decline, a generated kernel runs."""

from __future__ import annotations

from phisdk.plugin import DataType, KernelContext, Launch, TensorMeta
from phisdk_gpu.binding import bind, spec
from phisdk_kernels import plan_norm, plan_softmax

KERNEL_FLOATS = (DataType.float16, DataType.bfloat16, DataType.float32)


def holds_kernel_floats(ctx: KernelContext) -> bool:
    metas = (*ctx.outputs, *ctx.tensors.values())
    return bool(ctx.inputs[0].ndim) and all(meta.dtype in KERNEL_FLOATS for meta in metas)


def softmax(ctx: KernelContext) -> Launch:
    out, x = spec(ctx.outputs[0]), spec(ctx.inputs[0])
    log = ctx.op.name == "log_softmax"
    plan = plan_softmax(ctx.device.machine, out, x, dim=ctx.attrs["dim"], log=log)
    return bind(ctx, plan, range(2))


def _has_dense_rows(meta: TensorMeta, axes: int) -> bool:
    return meta.view(meta.shape[-axes:], meta.strides[-axes:]).is_contiguous


def has_dense_rows(ctx: KernelContext) -> bool:
    axes = len(ctx.attrs["normalized_shape"])
    whole = (*ctx.outputs[1:], *filter(None, ctx.inputs[1:]))
    return (
        holds_kernel_floats(ctx)
        and all(_has_dense_rows(meta, axes) for meta in (ctx.outputs[0], ctx.inputs[0]))
        and all(meta.is_contiguous for meta in whole)
    )


def norm(ctx: KernelContext) -> Launch:
    metas, first = (*ctx.outputs, *ctx.inputs), len(ctx.outputs)
    center = ctx.op.name != "rms_norm"
    statistics = (1, 2) if first > 1 else (None, None)
    positions = (0, first, first + 1, first + 2 if center else None, None, None, *statistics)
    plan = plan_norm(
        ctx.device.machine,
        *(None if at is None else spec(metas[at]) for at in positions),
        eps=ctx.attrs["eps"],
        center=center,
        axes=len(ctx.attrs["normalized_shape"]),
    )
    return bind(ctx, plan, positions)
