"""Matrix products and convolutions on our own kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from phisdk.core.dtype import REALS, DataType
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.kernel import Launch
from phisdk.triton.library import KERNEL_FLOATS
from phisdk.triton.library.binding import bind, machine_of, spec
from phisdk.triton.library.epilogue import epilogue_of, is_printable
from phisdk_kernels import (
    Plan,
    Spec,
    Window,
    plan_conv2d,
    plan_conv2d_weight_gradient,
    plan_matmul,
    tf32_allowed,
)

MOST_OPERANDS = 3
"""Of an epilogue. Each may hold a whole tile in registers."""
_LARGE_BATCH, _TINY_PRODUCT = 256, 1024


def following_tf32(
    ctx: KernelContext, build: Callable[[bool], Launch], allowed: Callable[[], bool] = tf32_allowed
) -> Launch:
    """Plans outlive changes to torch's setting, so float32 asks at each launch."""
    if ctx.dtype is not DataType.float32 or not machine_of(ctx).has_tf32:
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
        if ctx.dtype not in (*KERNEL_FLOATS, DataType.float64):  # it is about to be widened
            return False
        return self.plan(ctx, ctx.dtype is DataType.float32 and self.may_use_tf32()).prefers_vendor


def convolution_may_use_tf32() -> bool:
    """cuDNN's own setting is on unless someone turns it off, so alone it is no request."""
    return tf32_allowed() and torch.backends.cudnn.conv.fp32_precision != "ieee"


def _specs(ctx: KernelContext) -> list[Spec]:
    """In the call's dtype: selection asks for plans before the inputs are cast."""
    return [spec(meta, ctx.dtype) for meta in (*ctx.outputs, *ctx.inputs[:3])]


def window_of(ctx: KernelContext) -> Window:
    return Window(*(ctx.attrs[name] for name in Window._fields))


def _matmul(ctx: KernelContext, tf32: bool) -> Plan:
    return plan_matmul(machine_of(ctx), *_specs(ctx), tf32=tf32)


def _fused_matmul(ctx: KernelContext, tf32: bool) -> Plan:
    return plan_matmul(machine_of(ctx), *_specs(ctx), epilogue=epilogue_of(ctx), tf32=tf32)


def gains_from_fusing(ctx: KernelContext) -> bool:
    """Where cuBLAS is faster, it and a second kernel are."""
    operands = ctx.input("operands")
    fits = len(operands) <= MOST_OPERANDS and all(meta.dtype in REALS for meta in operands)
    return fits and fills_tiles(ctx) and is_printable(ctx) and not MATMUL.prefers_vendor(ctx)


def is_large_batch(count: int, *sizes: int) -> bool:
    """Of matrices so small that a program for each would be nearly all padding."""
    return count >= _LARGE_BATCH and math.prod(sizes) <= _TINY_PRODUCT


def fills_tiles(ctx: KernelContext) -> bool:
    *batch, m, n = ctx.outputs[0].shape
    return not is_large_batch(math.prod(batch), m, n, ctx.inputs[0].shape[-1])


def is_transposed(ctx: KernelContext) -> bool:
    return "output_padding" in ctx.attrs


def images_fill_tiles(ctx: KernelContext) -> bool:
    (out,), weight = ctx.outputs, ctx.inputs[1]
    return not is_large_batch(out.shape[0], *out.shape[2:], weight.numel)


def _conv2d(ctx: KernelContext, tf32: bool) -> Plan:
    options: dict[str, Any] = {"window": window_of(ctx), "transposed": is_transposed(ctx)}
    return plan_conv2d(machine_of(ctx), *_specs(ctx), tf32=tf32, **options)


def _weight_gradient(ctx: KernelContext, tf32: bool) -> Plan:
    machine = machine_of(ctx)
    return plan_conv2d_weight_gradient(machine, *_specs(ctx), window=window_of(ctx), tf32=tf32)


MATMUL = Product(_matmul)
FUSED_MATMUL = Product(_fused_matmul)
CONV2D = Product(_conv2d, convolution_may_use_tf32)
WEIGHT_GRADIENT = Product(_weight_gradient, convolution_may_use_tf32)
