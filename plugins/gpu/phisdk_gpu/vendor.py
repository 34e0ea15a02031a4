"""The calls that go to torch: products where cuBLAS or cuDNN win, and copies of rare dtypes."""

from __future__ import annotations

from typing import Any

import torch

from phisdk.plugin import REALS, KernelContext, Launch
from phisdk.triton.library.attention import FORWARD, heads_suit_the_tiles
from phisdk.triton.library.products import (
    CONV2D,
    MATMUL,
    convolution_may_use_tf32,
    is_transposed,
    window_of,
)
from phisdk_kernels import vendor

_LARGEST_TO_ROUND = 464  # to float8_e4m3fn's 448


def cublas_is_faster(ctx: KernelContext) -> bool:
    a, _, bias = ctx.inputs
    return (a.ndim == 2 or not bias) and MATMUL.prefers_vendor(ctx)


def matmul(ctx: KernelContext) -> Launch:
    return vendor.matmul


def cudnn_is_faster(ctx: KernelContext) -> bool:
    """In three dimensions its only rival copies every window to memory."""
    if ctx.outputs[0].ndim > 4:
        return not ctx.device.machine.wants_large_tiles
    return CONV2D.prefers_vendor(ctx)


def convolution(ctx: KernelContext) -> Launch:
    options: dict[str, Any] = {"window": window_of(ctx), "transposed": is_transposed(ctx)}
    return lambda *tensors: vendor.convolution(*tensors, tf32=convolution_may_use_tf32(), **options)


def fused_attention_is_faster(ctx: KernelContext) -> bool:
    """torch's fused kernels take only this form; the rest would build every score in memory."""
    query, key, value, mask = ctx.inputs
    if (
        mask
        or ctx.attrs["as_written"]
        or not query.ndim == key.ndim == 4
        or key.shape != value.shape
    ):
        return False
    shares_heads = query.shape[1] != key.shape[1]
    return (
        query.shape[0] == key.shape[0]
        and (not shares_heads or (ctx.attrs["enable_gqa"] and ctx.dtype.itemsize == 2))
        and (query.shape[2] == key.shape[2] or not ctx.attrs["is_causal"])
        and heads_suit_the_tiles(ctx)
        and FORWARD.prefers_vendor(ctx)
    )


def attention(ctx: KernelContext) -> Launch:
    options = {name: ctx.attrs[name] for name in ("is_causal", "scale", "enable_gqa")}
    return lambda *tensors: vendor.attention(*tensors, **options)


def has_a_rare_dtype(ctx: KernelContext) -> bool:
    """Triton has no complex numbers, and float8 only on some GPUs."""
    return any(meta.dtype not in REALS for meta in (*ctx.outputs, *ctx.inputs))


def copy(ctx: KernelContext) -> Launch:
    def launch(out: Any, x: Any) -> None:
        drops_imaginary = x.is_complex() and not (out.is_complex() or out.dtype is torch.bool)
        with vendor.plainly(out):
            x = x.real if drops_imaginary else x
            if out.dtype is torch.float8_e4m3fn and x.dtype is not out.dtype:
                # As the reference does. Whether torch saturates instead depends on its version.
                x = torch.where(x.float().abs() > _LARGEST_TO_ROUND, torch.nan, x.float())
            out.copy_(x)

    return launch
