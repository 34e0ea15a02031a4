"""Cross-entropy and AdamW."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch

from phisdk.core import errors
from phisdk.core.dtype import DataType
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.kernel import Launch
from phisdk.triton.library import KERNEL_FLOATS
from phisdk.triton.library.binding import Uploaded, address_of, bind, bind_planner, machine_of, spec
from phisdk.triton.native import TORCH_DTYPES
from phisdk_kernels import (
    Plan,
    Spec,
    adamw_factors,
    adamw_table,
    plan_adamw,
    plan_cross_entropy,
    plan_cross_entropy_backward,
)


def _loss_options(ctx: KernelContext) -> dict[str, Any]:
    return {"ignore_index": ctx.attrs["ignore_index"], "smoothing": ctx.attrs["label_smoothing"]}


def cross_entropy(ctx: KernelContext) -> Launch:
    message = f"{ctx.op}: a target is out of bounds"
    code = ctx.runtime.late_errors.code(errors.OutOfRangeError, message)
    specs = [spec(meta) for meta in (*ctx.outputs, *ctx.inputs)] + [Spec.dense((), torch.int32)]
    plan = plan_cross_entropy(machine_of(ctx), *specs, code=code, **_loss_options(ctx))
    return bind(ctx, plan, range(5), faults=True)


def has_narrow_statistics(ctx: KernelContext) -> bool:
    return all(meta.dtype in KERNEL_FLOATS for meta in ctx.inputs if meta.dtype.is_float)


def cross_entropy_backward(ctx: KernelContext) -> Launch:
    dlogits, grad, logits, target, peak, total = range(6)
    positions = dlogits, grad, peak, total, logits, target
    return bind_planner(ctx, plan_cross_entropy_backward, positions, **_loss_options(ctx))


def can_be_flattened(ctx: KernelContext) -> bool:
    """Each parameter is dense, in the order of its gradient and moments, with uniform dtypes."""
    *lists, steps, _ = ctx.grouped(ctx.inputs)
    parameters, grads, firsts, seconds = lists
    dtypes = [{meta.dtype for meta in metas} for metas in (parameters + grads, firsts + seconds)]
    return (
        all(len(found) == 1 and found <= {*KERNEL_FLOATS} for found in dtypes)
        and all(step.dtype is DataType.float32 for step in steps)
        and all(
            x.is_dense and all(other.has_strides(x.strides) for other in others)
            for x, *others in zip(*lists, strict=True)
        )
    )


def adamw(ctx: KernelContext) -> Launch:
    machine, attrs = machine_of(ctx), ctx.attrs
    parameters, moments = ctx.input("parameters"), ctx.input("firsts")
    count, sizes = len(parameters), [meta.numel for meta in parameters]
    dtypes = TORCH_DTYPES[parameters[0].dtype], TORCH_DTYPES[moments[0].dtype]
    settings = (attrs["beta1"], attrs["beta2"]), attrs["eps"], attrs["weight_decay"]

    @lru_cache(maxsize=4)  # an allocator tends to give each step's gradients the same addresses
    def prepared(addresses: tuple[int, ...]) -> tuple[Plan, Uploaded]:
        aligned = not any(address % 16 for address in addresses[:-count])
        by_tensor = [address for i in range(count) for address in addresses[i::count]]
        plan = plan_adamw(machine, count, sum(sizes), *dtypes, aligned=aligned, counted=True)
        return plan, Uploaded(ctx, adamw_table(sizes, by_tensor).numpy())

    def launch(*values: Any) -> None:
        plan, table = prepared(tuple(address_of(ctx, tensor) for tensor in values[:-1]))
        plan.run(table.address, *adamw_factors(1, values[-1], *settings))

    return launch
