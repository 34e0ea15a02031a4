"""torch's routes to cuBLAS and cuDNN, or their ROCm twins, for the calls where those win."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from phisdk.plugin import DataType, KernelContext
from phisdk_gpu import products
from phisdk_kernels import tf32_allowed


@contextlib.contextmanager
def _plain(out: Any) -> Iterator[None]:
    """The caller's autocast must not narrow a kernel, and `out` may be an inference tensor."""
    with torch.inference_mode(), torch.autocast(out.device.type, enabled=False):
        yield


def _wins(ctx: KernelContext, planner: products.Planner, tf32: bool) -> bool:
    return planner(ctx, tf32 and ctx.dtype is DataType.float32).prefers_vendor


def cublas_is_faster(ctx: KernelContext) -> bool:
    a, _, bias = ctx.inputs
    return (a.ndim == 2 or not bias) and _wins(ctx, products.matmul_plan, tf32_allowed())


def matmul(ctx: KernelContext, out: Any, a: Any, b: Any, bias: Any) -> None:
    with _plain(out):
        if bias is not None:
            torch.addmm(bias, a, b, out=out)
        elif out.is_contiguous():
            torch.matmul(a, b, out=out)
        else:
            out.copy_(a @ b)


def cudnn_is_faster(ctx: KernelContext) -> bool:
    return _wins(ctx, products.conv2d_plan, products.conv2d_may_use_tf32())


def conv2d(
    ctx: KernelContext, out: Any, x: Any, weight: Any, bias: Any,
    *, stride: Any, padding: Any, dilation: Any, groups: int,
) -> None:  # fmt: skip
    cudnn = torch.backends.cudnn
    with _plain(out):
        # The one form of convolution that takes TF32 as an argument, not from a global.
        result = torch.ops.aten._convolution(
            x, weight, None, stride, padding, dilation, False, (0, 0), groups,
            cudnn.benchmark, cudnn.deterministic, cudnn.enabled, products.conv2d_may_use_tf32(),
        )  # fmt: skip
        if bias is None:
            out.copy_(result)
        else:
            torch.add(result, bias[:, None, None], out=out)


def fused_attention_is_faster(ctx: KernelContext) -> bool:
    """torch's fused kernels take only this form; the rest would build every score in memory."""
    query, key, value, mask = ctx.inputs
    heads_match = ctx.attrs["enable_gqa"] or query.shape[1:2] == key.shape[1:2]
    alike = query.ndim == key.ndim == 4 and key.shape == value.shape and heads_match
    plain = alike and not mask and query.shape[0] == key.shape[0] and ctx.dtype.itemsize == 2
    return plain and products.heads_fit_a_tile(ctx) and _wins(ctx, products.attention_plan, False)


def attention(
    ctx: KernelContext, out: Any, query: Any, key: Any, value: Any,
    *, is_causal: bool, scale: float | None, enable_gqa: bool,
) -> None:  # fmt: skip
    with _plain(out):
        result = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
        )
        out.copy_(result)
