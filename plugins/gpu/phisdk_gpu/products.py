"""Matrix products, convolution and attention on our own kernels."""

from __future__ import annotations

from collections.abc import Callable

import torch

from phisdk.plugin import DataType, KernelContext, Launch
from phisdk_gpu.binding import bind, by_precision, spec
from phisdk_kernels import (
    WIDEST_HEAD,
    Plan,
    Spec,
    Window,
    plan_attention,
    plan_conv2d,
    plan_matmul,
    tf32_allowed,
)

Planner = Callable[[KernelContext, bool], Plan]
"""From a call, and whether TF32 is allowed."""


def matmul_plan(ctx: KernelContext, tf32: bool) -> Plan:
    specs = [spec(meta, ctx.dtype) for meta in (*ctx.outputs, *ctx.inputs)]
    return plan_matmul(ctx.device.machine, *specs, tf32=tf32)


def matmul(ctx: KernelContext) -> Launch:
    return by_precision(ctx, lambda tf32: bind(ctx, matmul_plan(ctx, tf32), range(4)))


def conv2d_may_use_tf32() -> bool:
    """cuDNN's own setting is on unless someone turns it off, so alone it is no request."""
    return tf32_allowed() and torch.backends.cudnn.conv.fp32_precision != "ieee"


def window_of(ctx: KernelContext) -> Window:
    return Window(*(ctx.attrs[name] for name in Window._fields))


def conv2d_plan(ctx: KernelContext, tf32: bool) -> Plan:
    specs = [spec(meta, ctx.dtype) for meta in (*ctx.outputs, *ctx.inputs)]
    return plan_conv2d(ctx.device.machine, *specs, window=window_of(ctx), tf32=tf32)


def conv2d(ctx: KernelContext) -> Launch:
    return by_precision(
        ctx, lambda tf32: bind(ctx, conv2d_plan(ctx, tf32), range(4)), conv2d_may_use_tf32
    )


def heads_fit_a_tile(ctx: KernelContext) -> bool:
    query, key, value, mask = ctx.inputs
    same_heads = key.shape[-3:-2] == value.shape[-3:-2]
    narrow_mask = not mask or mask.dtype is not DataType.float64
    return max(query.shape[-1], value.shape[-1]) <= WIDEST_HEAD and same_heads and narrow_mask


def _with_heads(tensor: Spec) -> Spec:
    return tensor if len(tensor.shape) > 2 else tensor.broadcast_to((1, *tensor.shape), "input")


def attention_plan(ctx: KernelContext, tf32: bool) -> Plan:
    metas = (*ctx.outputs, *ctx.inputs[:3])
    out, query, key, value = (_with_heads(spec(meta, ctx.dtype)) for meta in metas)
    query = query.broadcast_to((*out.shape[:-1], query.shape[-1]), "query")
    return plan_attention(
        ctx.device.machine, out, query, key, value, spec(ctx.inputs[3]),
        causal=ctx.attrs["is_causal"], scale=ctx.attrs["scale"], tf32=tf32,
    )  # fmt: skip


def attention(ctx: KernelContext) -> Launch:
    positions = (*range(5), None, None)
    return by_precision(ctx, lambda tf32: bind(ctx, attention_plan(ctx, tf32), positions))
