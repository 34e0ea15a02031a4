"""From a call's metas to a plan's specs, and from the call's tensors to the plan's addresses."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, overload
from weakref import WeakKeyDictionary

import torch

from phisdk.plugin import DataType, KernelContext, Launch, TensorMeta
from phisdk_kernels import Plan, Spec

TORCH_DTYPES = {dtype: getattr(torch, dtype.name) for dtype in DataType}
KERNEL_FLOATS = (DataType.float16, DataType.bfloat16, DataType.float32)
BOUND: WeakKeyDictionary[KernelContext, tuple[Plan, bool]] = WeakKeyDictionary()
"""Each bound call's plan, and whether it can report a fault."""


@overload
def spec(meta: None, dtype: DataType | None = None) -> None: ...
@overload
def spec(meta: TensorMeta, dtype: DataType | None = None) -> Spec: ...
def spec(meta: TensorMeta | None, dtype: DataType | None = None) -> Spec | None:
    if meta is None:
        return None
    return Spec(meta.shape, meta.strides, TORCH_DTYPES[dtype or meta.dtype])


def bind(
    ctx: KernelContext, plan: Plan, positions: Iterable[int | None], *, faults: bool = False
) -> Launch:
    """A launch that runs `plan` on the values at `positions` among the outputs, then inputs.

    With `faults`, the address of the device's late-error word follows them.
    """
    metas = (*ctx.outputs, *ctx.inputs)
    arguments = [_argument(at, None if at is None else metas[at]) for at in positions]
    BOUND[ctx] = plan, faults
    late = ctx.runtime.late_errors if faults else None
    factory = _factory(len(metas), tuple(arguments), faults)
    return factory(plan.run, late, late and late.handle.data_ptr())


def bind_planner(
    ctx: KernelContext,
    planner: Callable[..., Plan],
    positions: Sequence[int | None],
    **options: Any,
) -> Launch:
    """For a planner that takes a spec for each of the values at `positions`."""
    metas = (*ctx.outputs, *ctx.inputs)
    specs = [None if at is None else spec(metas[at]) for at in positions]
    return bind(ctx, planner(ctx.device.machine, *specs, **options), positions)


def _argument(position: int | None, meta: TensorMeta | None) -> str:
    if meta is None:
        return "None"
    return f"v{position}" if meta.is_number else f"v{position}.data_ptr()"


@lru_cache(maxsize=1024)
def _factory(count: int, arguments: tuple[str, ...], faults: bool) -> Callable[..., Launch]:
    """Straight-line code, since a loop over the arguments would cost as much as the launch."""
    source = f"""
def factory(run, late, word):
    def launch({", ".join(f"v{i}" for i in range(count))}):
        run({", ".join(arguments + ("word",) * faults)})
        {"late.armed = True" * faults}
    return launch
"""
    namespace: dict[str, Any] = {}
    exec(compile(source, "<phisdk_gpu launch>", "exec"), namespace)
    return namespace["factory"]
