"""From a call's metas to a plan's specs, and from a plan to a launch on the call's device."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

import numpy as np

from phisdk.codegen.compiler import CCompiler
from phisdk.core.dtype import DataType
from phisdk.core.meta import TensorMeta
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.discovery import get_backend
from phisdk.dispatch.kernel import Launch
from phisdk.triton.library import translated_plans
from phisdk.triton.native import TORCH_DTYPES
from phisdk_kernels import Machine, Plan, Spec


@overload
def spec(meta: None, dtype: DataType | None = None) -> None: ...
@overload
def spec(meta: TensorMeta, dtype: DataType | None = None) -> Spec: ...
def spec(meta: TensorMeta | None, dtype: DataType | None = None) -> Spec | None:
    if meta is None:
        return None
    return Spec(meta.shape, meta.strides, TORCH_DTYPES[dtype or meta.dtype])


def compiler_of(ctx: KernelContext) -> Any:
    return get_backend(ctx.place).kernel_compiler


def machine_of(ctx: KernelContext) -> Machine:
    """What the call's tiles are chosen for."""
    compiler = compiler_of(ctx)
    if isinstance(compiler, CCompiler):
        return translated_plans.machine_for(compiler.target(ctx.runtime))
    return compiler.machine(ctx.runtime)


def is_processor(ctx: KernelContext) -> bool:
    return machine_of(ctx).is_processor


def bind(
    ctx: KernelContext, plan: Plan, positions: Iterable[int | None], *, faults: bool = False
) -> Launch:
    """A launch that runs `plan` on the values at `positions` among the outputs, then inputs."""
    compiler = compiler_of(ctx)
    if isinstance(compiler, CCompiler):
        return translated_plans.bind(ctx, compiler, plan, positions)
    return compiler.bind(ctx, plan, positions, faults=faults)


def bind_planner(
    ctx: KernelContext,
    planner: Callable[..., Plan],
    positions: Sequence[int | None],
    **options: Any,
) -> Launch:
    """For a planner that takes a spec for each of the values at `positions`."""
    metas = (*ctx.outputs, *ctx.inputs)
    specs = [None if at is None else spec(metas[at]) for at in positions]
    return bind(ctx, planner(machine_of(ctx), *specs, **options), positions)


def address_of(ctx: KernelContext, tensor: Any) -> int:
    """Of a launch's tensor, on a device with its own Triton backend."""
    if ctx.runtime.arrays:
        return tensor.data_ptr()
    return compiler_of(ctx).address(ctx.runtime, tensor.handle) + tensor.byte_offset


class Uploaded:
    """Integers in the device's memory, which stays theirs for as long as this lives."""

    def __init__(self, ctx: KernelContext, integers: Any) -> None:
        host = np.array(integers, np.int64).reshape(-1).view(np.uint8)
        self._storage = ctx.runtime.allocate(len(host))
        ctx.runtime.write(self._storage.handle, 0, host, owned=True)
        self.address: int = compiler_of(ctx).address(ctx.runtime, self._storage.handle)
