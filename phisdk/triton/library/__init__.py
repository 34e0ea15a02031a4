"""The kernels written in Triton, as a backend's registered kernels.

This module imports neither Triton nor PyTorch: the others are imported by the first call.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from typing import Any

from phisdk import ops
from phisdk.core.dtype import DataType
from phisdk.core.layout import DataLayout
from phisdk.dispatch.backend import Backend
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.kernel import Arg

KERNEL_FLOATS = (DataType.float16, DataType.bfloat16, DataType.float32)


@cache
def is_installed() -> bool:
    return all(map(find_spec, ("torch", "triton")))


def _later(module: str, name: str) -> Callable[[KernelContext], Any]:
    """A function of one of this package's modules. Without Triton, it declines every call."""

    def call(ctx: KernelContext) -> Any:
        return is_installed() and attrgetter(name)(import_module(f"{__name__}.{module}"))(ctx)

    call.__name__ = name if is_installed() else "the lack of torch or triton"
    return call


def _channels_last(ctx: KernelContext, name: str) -> Arg | None:
    """Only a GPU gathers fast enough to read the channels of an image from far apart."""
    is_image = name in ("x", "weight", "grad")
    return Arg(layout=DataLayout.NHWC) if is_image and _is_processor(ctx) else None


_is_processor = _later("binding", "is_processor")


def register_heavy_kernels(backend: Backend) -> None:
    """Attention and convolution, which every backend with a compiler takes from this library."""

    def register(op: Any, name: str, module: str, family: str, supports: str, **more: Any) -> None:
        backend.kernel(
            op,
            name=name,
            dtypes=KERNEL_FLOATS,
            layout=DataLayout.ANY,
            supports=_later(module, supports),
            builds=True,
            **more,
        )(_later(module, f"{family}.build"))

    for op, name, family in (
        (ops.conv2d, "triton_conv2d", "CONV2D"),
        (ops.conv_transpose2d, "triton_conv2d", "CONV2D"),
        (ops.conv2d_weight_gradient, "triton_conv2d_weight_gradient", "WEIGHT_GRADIENT"),
    ):
        register(op, name, "products", family, "images_fill_tiles", arg_for=_channels_last)
    for op, name, family in (
        (ops.scaled_dot_product_attention, "triton_attention", "FORWARD"),
        (ops.attention_backward, "triton_attention_backward", "BACKWARD"),
    ):
        register(op, name, "attention", family, "heads_suit_the_tiles")
