"""Matrix products and convolutions on our own kernels."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch

from phisdk.plugin import DataType, KernelContext, Launch
from phisdk_gpu.binding import bind, spec
from phisdk_kernels import (
    Epilogue,
    Plan,
    Spec,
    Window,
    plan_conv2d,
    plan_conv2d_weight_gradient,
    plan_matmul,
    tf32_allowed,
)


def following_tf32(
    ctx: KernelContext, build: Callable[[bool], Launch], allowed: Callable[[], bool] = tf32_allowed
) -> Launch:
    """Plans outlive changes to torch's setting, so float32 asks at each launch."""
    if ctx.dtype is not DataType.float32:
        return build(False)
    launch = cache(build)
    launch(allowed())
    return lambda *values: launch(allowed())(*values)


class Product(NamedTuple):
    """A family of kernels that multiply on tensor cores."""

    plan: Callable[..., Plan]
    """From a call and whether to use TF32."""
    may_use_tf32: Callable[[], bool] = tf32_allowed
    positions: tuple[int | None, ...] | None = None
    """The outputs and inputs that the plan takes, if not simply all of them."""

    def build(self, ctx: KernelContext) -> Launch:
        positions = self.positions or range(len(ctx.outputs) + len(ctx.inputs))
        return following_tf32(
            ctx, lambda tf32: bind(ctx, self.plan(ctx, tf32), positions), self.may_use_tf32
        )

    def prefers_vendor(self, ctx: KernelContext) -> bool:
        return self.plan(ctx, ctx.dtype is DataType.float32 and self.may_use_tf32()).prefers_vendor


def convolution_may_use_tf32() -> bool:
    """cuDNN's own setting is on unless someone turns it off, so alone it is no request."""
    return tf32_allowed() and torch.backends.cudnn.conv.fp32_precision != "ieee"


def _specs(ctx: KernelContext, out: Spec | None = None) -> list[Spec]:
    """In the call's dtype: selection asks for plans before the inputs are cast."""
    return [out or spec(ctx.outputs[0], ctx.dtype), *(spec(x, ctx.dtype) for x in ctx.inputs)]


def window_of(ctx: KernelContext) -> Window:
    return Window(*(ctx.attrs[name] for name in Window._fields))


def _matmul(
    ctx: KernelContext, tf32: bool, out: Spec | None = None, epilogue: Epilogue | None = None
) -> Plan:
    return plan_matmul(ctx.device.machine, *_specs(ctx, out), epilogue=epilogue, tf32=tf32)


def is_transposed(ctx: KernelContext) -> bool:
    return "output_padding" in ctx.attrs


def _conv2d(
    ctx: KernelContext, tf32: bool, out: Spec | None = None, epilogue: Epilogue | None = None
) -> Plan:
    return plan_conv2d(
        ctx.device.machine, *_specs(ctx, out),
        window=window_of(ctx), transposed=is_transposed(ctx), epilogue=epilogue, tf32=tf32,
    )  # fmt: skip


def _weight_gradient(ctx: KernelContext, tf32: bool) -> Plan:
    machine = ctx.device.machine
    return plan_conv2d_weight_gradient(machine, *_specs(ctx), window=window_of(ctx), tf32=tf32)


MATMUL = Product(_matmul)
CONV2D = Product(_conv2d, convolution_may_use_tf32)
WEIGHT_GRADIENT = Product(_weight_gradient, convolution_may_use_tf32)
