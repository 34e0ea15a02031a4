"""torch's routes to cuBLAS and cuDNN, or their ROCm twins, writing into `out` as a plan does.

Tuning times these very functions, so the price of their final copy counts against them.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .convolution import Window


@contextlib.contextmanager
def plainly(out: Tensor) -> Iterator[None]:
    """The caller's autocast must not narrow a kernel, and `out` may be an inference tensor."""
    with torch.inference_mode(), torch.autocast(out.device.type, enabled=False):
        yield


def matmul(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None) -> None:
    """With a bias, `a` and `b` are plain matrices."""
    with plainly(out):
        if bias is not None:
            torch.addmm(bias, a, b, out=out)
        elif out.is_contiguous():
            torch.matmul(a, b, out=out)
        else:
            out.copy_(a @ b)


def convolution(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    window: Window,
    transposed: bool = False,
    tf32: bool = False,
) -> None:
    """In two or three dimensions. The size of `out` stands for the output padding."""
    cudnn, (stride, padding, dilation, groups) = torch.backends.cudnn, window
    axes = out.shape[2:], x.shape[2:], weight.shape[2:], stride, padding, dilation
    extra = [
        size - ((n - 1) * step + gap * (taps - 1) + 1 - 2 * pad) if transposed else 0
        for size, n, taps, step, pad, gap in zip(*axes, strict=True)
    ]
    with plainly(out):
        # The one form of convolution that takes TF32 as an argument, not from a global.
        result = torch.ops.aten._convolution(
            x, weight, None, stride, padding, dilation, transposed, extra, groups,
            cudnn.benchmark, cudnn.deterministic, cudnn.enabled, tf32,
        )  # fmt: skip
        if bias is None:
            out.copy_(result)
        else:
            torch.add(result, bias.view(-1, *(1,) * len(extra)), out=out)


def attention(out: Tensor, *inputs: Tensor | None, **options: Any) -> None:
    """Takes the arguments of torch's scaled_dot_product_attention."""
    with plainly(out):
        out.copy_(torch.nn.functional.scaled_dot_product_attention(*inputs, **options))
