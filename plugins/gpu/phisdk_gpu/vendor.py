"""torch's routes to cuBLAS and cuDNN, or their ROCm twins, where those win; and its copy."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from phisdk.plugin import REALS, KernelContext
from phisdk_gpu.attention import FORWARD, heads_fit_a_tile
from phisdk_gpu.products import CONV2D, MATMUL, convolution_may_use_tf32, is_transposed


@contextlib.contextmanager
def _plain(out: Any) -> Iterator[None]:
    """The caller's autocast must not narrow a kernel, and `out` may be an inference tensor."""
    with torch.inference_mode(), torch.autocast(out.device.type, enabled=False):
        yield


def cublas_is_faster(ctx: KernelContext) -> bool:
    a, _, bias = ctx.inputs
    return (a.ndim == 2 or not bias) and MATMUL.prefers_vendor(ctx)


def matmul(ctx: KernelContext, out: Any, a: Any, b: Any, bias: Any) -> None:
    with _plain(out):
        if bias is not None:
            torch.addmm(bias, a, b, out=out)
        elif out.is_contiguous():
            torch.matmul(a, b, out=out)
        else:
            out.copy_(a @ b)


def cudnn_is_faster(ctx: KernelContext) -> bool:
    """In three dimensions its only rival copies every window to memory."""
    if ctx.outputs[0].ndim > 4:
        return not ctx.device.machine.wants_large_tiles
    return CONV2D.prefers_vendor(ctx)


def convolution(ctx: KernelContext, out: Any, x: Any, weight: Any, bias: Any, **attrs: Any) -> None:
    cudnn, rank = torch.backends.cudnn, out.ndim - 2
    with _plain(out):
        # The one form of convolution that takes TF32 as an argument, not from a global.
        result = torch.ops.aten._convolution(
            x, weight, None, attrs["stride"], attrs["padding"], attrs["dilation"],
            is_transposed(ctx), attrs.get("output_padding", (0,) * rank), attrs["groups"],
            cudnn.benchmark, cudnn.deterministic, cudnn.enabled, convolution_may_use_tf32(),
        )  # fmt: skip
        if bias is None:
            out.copy_(result)
        else:
            torch.add(result, bias.view(-1, *(1,) * rank), out=out)


def fused_attention_is_faster(ctx: KernelContext) -> bool:
    """torch's fused kernels take only this form; the rest would build every score in memory."""
    query, key, value, mask = ctx.inputs
    heads_match = ctx.attrs["enable_gqa"] or query.shape[1:2] == key.shape[1:2]
    alike = query.ndim == key.ndim == 4 and key.shape == value.shape and heads_match
    plain = alike and not mask and query.shape[0] == key.shape[0] and ctx.dtype.itemsize == 2
    return plain and heads_fit_a_tile(ctx) and FORWARD.prefers_vendor(ctx)


def attention(ctx: KernelContext, out: Any, *inputs: Any, **attrs: Any) -> None:
    with _plain(out):
        out.copy_(torch.nn.functional.scaled_dot_product_attention(*inputs, **attrs))


def has_a_rare_dtype(ctx: KernelContext) -> bool:
    """Triton has no complex numbers, and float8 only on some GPUs."""
    return any(meta.dtype not in REALS for meta in (*ctx.outputs, *ctx.inputs))


def copy(ctx: KernelContext, out: Any, x: Any) -> None:
    drops_imaginary = x.is_complex() and not (out.is_complex() or out.dtype is torch.bool)
    with _plain(out):
        out.copy_(x.real if drops_imaginary else x)
