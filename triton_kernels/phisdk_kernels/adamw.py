"""One AdamW step for any number of tensors, in one launch.

The tensors are found through an int64 table in device memory: where each starts if all were laid
end to end, then the addresses of the parameters, gradients, first and second moments and,
where each tensor counts its own steps, of that float32 count.
"""

import itertools
import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from .indexing import find_segment, slot_count
from .launch import Buffer, Call, Machine, Plan, Scalar, Spec, Varying, cached_plan
from .launch.spec import require_floats

_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@triton.jit
def _pointer(entry: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(entry).to(tl.pointer_type(DTYPE))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _update(pointers: tl.tuple, index: tl.tensor, inside: tl.tensor, factors: tl.tuple) -> None:
    shrink, mix1, mix2, step_size, correction, eps = factors
    gradient = tl.load(pointers[1] + index, inside).to(tl.float32)
    first = tl.load(pointers[2] + index, inside).to(tl.float32)
    second = tl.load(pointers[3] + index, inside).to(tl.float32)
    value = tl.load(pointers[0] + index, inside).to(tl.float32)
    first += (gradient - first) * mix1
    second = second * (1.0 - mix2) + gradient * gradient * mix2
    value = value * shrink - step_size * first / (tl.sqrt(second) * correction + eps)
    tl.store(pointers[0] + index, value.to(pointers[0].dtype.element_ty), inside)
    tl.store(pointers[2] + index, first.to(pointers[2].dtype.element_ty), inside)
    tl.store(pointers[3] + index, second.to(pointers[3].dtype.element_ty), inside)


@triton.jit
def adamw_step(
    table: tl.tensor, count: tl.tensor, settings: tl.tuple, DTYPE: tl.constexpr,
    STATE: tl.constexpr, ALIGNED: tl.constexpr, COUNTED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    tensor, tile = find_segment(tl.program_id(0), table, count, 1, BLOCK)
    size = tl.load(table + tensor + 1) - tl.load(table + tensor)
    entry = table + count + 1 + (5 if COUNTED else 4) * tensor
    step, lr, shrink, log_beta1, log_beta2, eps = settings
    if COUNTED:
        step = tl.load(_pointer(entry + 4, tl.float32, False))
    # 1 - beta ** step, from logarithms: float32 holds too few digits of a beta near 1.
    factors = (
        shrink,
        -libdevice.expm1(log_beta1),
        -libdevice.expm1(log_beta2),
        lr / -libdevice.expm1(step * log_beta1),
        tl.rsqrt(-libdevice.expm1(step * log_beta2)),
        eps,
    )
    pointers = (
        _pointer(entry, DTYPE, ALIGNED),
        _pointer(entry + 1, DTYPE, ALIGNED),
        _pointer(entry + 2, STATE, ALIGNED),
        _pointer(entry + 3, STATE, ALIGNED),
    )
    index = tile * BLOCK + tl.arange(0, BLOCK)
    if tile * BLOCK + BLOCK <= size:  # a mask would rule out 128-bit loads
        _update(pointers, index, None, factors)
    else:
        _update(pointers, index, index < size, factors)


def adamw_table(sizes: Sequence[int], addresses: Sequence[int]) -> torch.Tensor:
    """On the host. `addresses` has four for each tensor, or five with the steps."""
    entries = [0, *itertools.accumulate(sizes), *addresses]
    return torch.tensor(entries, dtype=torch.int64, device="cpu")


def adamw_factors(
    step: int, lr: float, betas: tuple[float, float], eps: float, weight_decay: float
) -> tuple[float, ...]:
    """For the step with this number, counted from 1."""
    if step < 1 or min(lr, eps, weight_decay) < 0 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(
            "AdamW needs step >= 1, betas in [0, 1) and no negative setting; got "
            f"step={step}, lr={lr}, betas={betas}, eps={eps}, weight_decay={weight_decay}"
        )
    logs = (math.log(beta) if beta else -math.inf for beta in betas)
    return float(step), float(lr), 1.0 - lr * weight_decay, *logs, float(eps)


@cached_plan
def plan_adamw(
    machine: Machine,
    count: int,
    numel: int,
    dtype: torch.dtype,
    state: torch.dtype,
    *,
    aligned: bool,
    counted: bool = False,
) -> Plan:
    """`run(table, *adamw_factors(...))` for `count` dense tensors of `numel` elements in all.

    Moments have the dtype `state`. `aligned` promises that every address is a multiple of 16.
    With `counted`, the table has each tensor's step, and the step among the factors is ignored.
    """
    require_floats(parameters=Spec.dense((), dtype), moments=Spec.dense((), state))
    table, factors = Buffer(torch.int64), tuple(Scalar(torch.float32) for _ in range(6))
    block, warps = (2**14, 4) if machine.wants_large_tiles else (4096, 16)
    call = Call(
        adamw_step, slot_count(numel, count, block), table, Varying(count), factors,
        _TYPES[dtype], _TYPES[state], aligned, counted, block, num_warps=warps,
    )  # fmt: skip
    return Plan(machine, (table, *factors), [call])
