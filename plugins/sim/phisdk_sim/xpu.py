"""The fixed-function profile: creation, copy, matmul and one picky convolution."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import phisdk_cpu
from phisdk.plugin import (
    FLOATS,
    Arg,
    Backend,
    BlockedFormat,
    DataLayout,
    KernelContext,
    Launch,
    ops,
)
from phisdk_sim.kernels import queued

BLOCK = 16


def _pack(weight: NDArray[Any]) -> NDArray[Any]:
    """(O, I, H, W) as (O / 16, H, W, I, 16), padded with zero filters."""
    padded = np.zeros((-(-len(weight) // BLOCK) * BLOCK, *weight.shape[1:]), weight.dtype)
    padded[: len(weight)] = weight
    return padded.reshape(-1, BLOCK, *weight.shape[1:]).transpose(0, 3, 4, 2, 1)


def _unpack(packed: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    return packed.transpose(0, 4, 3, 1, 2).reshape(-1, *shape[1:])[: shape[0]]


FILTER_BLOCKS = BlockedFormat("Ohwi16o", _pack, _unpack)


def _reference(ctx: KernelContext) -> Launch:
    cpu = phisdk_cpu.backend
    kernels = cpu.kernels(ctx.op) + (cpu.kernels(None) if ctx.formula else [])
    strided = (k for k in kernels if k.layout is DataLayout.ANY and ctx.dtype in k.dtypes)
    return next(kernel for kernel in strided if not kernel.objection(ctx)).build(ctx)


def _blocked_conv2d(ctx: KernelContext) -> Launch:
    x, packed, bias = ctx.inputs
    shape = (ctx.outputs[0].shape[1], packed.shape[3], *packed.shape[1:3])
    conv2d = _reference(ctx.replace(inputs=(x, packed.view(shape), bias)))
    return lambda out, x, weight, bias: conv2d(
        out, x, np.ascontiguousarray(_unpack(weight, shape)), bias
    )


def register(backend: Backend) -> None:
    for op in (ops.copy, ops.full, ops.iota, ops.progression, ops.matmul):
        kernel = backend.kernel(op, layout=DataLayout.ANY, builds=True, name=op.__name__)
        kernel(partial(queued, _reference))
    backend.kernel(
        ops.conv2d,
        dtypes=FLOATS,
        layout=DataLayout.NHWC,
        args={"weight": Arg(format=FILTER_BLOCKS)},
        builds=True,
        name="conv2d_nhwc",
    )(partial(queued, _blocked_conv2d))
