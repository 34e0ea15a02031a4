"""The loss and the optimizer step."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..adamw import adamw_factors, adamw_table, plan_adamw
from ..cross_entropy import plan_cross_entropy, plan_cross_entropy_backward
from ..launch import machine_for
from ._running import run


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, options: dict[str, Any]) -> Tensor:
        loss, peak, total = (logits.new_empty(target.shape, dtype=torch.float32) for _ in range(3))
        fault = logits.new_zeros((), dtype=torch.int32)
        run(plan_cross_entropy, loss, peak, total, logits, target, fault, **options)
        if not (logits.is_cuda and torch.cuda.is_current_stream_capturing()) and fault.item():
            raise IndexError(f"a target is outside the {logits.shape[options['dim']]} classes")
        ctx.save_for_backward(peak, total, logits, target)
        ctx.options = options
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        dlogits = torch.empty_like(saved[2])
        run(plan_cross_entropy_backward, dlogits, dloss.contiguous(), *saved, **ctx.options)
        return dlogits, None, None


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """As torch's with class indices. It waits for the device, to raise on a bad target."""
    dim = min(logits.ndim, 2) - 1
    if dim < 0 or target.shape != logits.shape[:dim] + logits.shape[dim + 1 :]:
        raise ValueError(
            f"targets of {tuple(target.shape)} do not fit logits of {tuple(logits.shape)}"
        )
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be none, sum or mean, not {reduction!r}")
    options = {"dim": dim, "ignore_index": ignore_index, "smoothing": label_smoothing}
    loss = _CrossEntropy.apply(logits, target.contiguous(), options)
    if reduction != "none":
        loss = loss.sum() / (target != ignore_index).sum() if reduction == "mean" else loss.sum()
    return loss.to(logits.dtype)


@functools.lru_cache(maxsize=16)
def _table(device: torch.device, sizes: tuple[int, ...], addresses: tuple[int, ...]) -> Tensor:
    """An allocator tends to give each step's gradients the addresses of the last one's."""
    return adamw_table(sizes, addresses).to(device)


def _laid_out_alike(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Dense and in one order, so that the kernel can treat them as flat. Copies only if it must."""
    parameter, gradient, first, second = tensors
    if any(x.shape != parameter.shape or x.device != parameter.device for x in tensors):
        raise ValueError("a parameter, its gradient and its moments need one shape and device")
    if gradient.dtype != parameter.dtype or first.dtype != second.dtype:
        raise TypeError("a gradient needs its parameter's dtype, and the moments one between them")
    if all(x.is_contiguous() for x in tensors):
        return list(tensors)
    return [x.permute(_memory_order(parameter)).contiguous() for x in tensors]


def _memory_order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=tensor.stride, reverse=True)


@torch.no_grad()
def adamw(
    parameters: Sequence[Tensor],
    gradients: Sequence[Tensor],
    first_moments: Sequence[Tensor],
    second_moments: Sequence[Tensor],
    step: int,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
) -> None:
    """Update parameters and moments in place, with one launch for each device and dtype."""
    factors = adamw_factors(step, lr, betas, eps, weight_decay)
    groups: dict[tuple[Any, ...], list[Tensor]] = collections.defaultdict(list)
    copied = []
    for given in zip(parameters, gradients, first_moments, second_moments, strict=True):
        flat = _laid_out_alike(given)
        groups[flat[0].device, flat[0].dtype, flat[2].dtype] += flat
        copied += [(given[i], flat[i], given[0]) for i in (0, 2, 3) if flat[i] is not given[i]]
    launches = []
    for (device, dtype, state), tensors in groups.items():
        sizes = tuple(x.numel() for x in tensors[::4])
        addresses = tuple(x.data_ptr() for x in tensors)
        aligned = not any(address % 16 for address in addresses)
        plan = plan_adamw(
            machine_for(device), len(sizes), sum(sizes), dtype, state, aligned=aligned
        )
        launches.append((plan, _table(device, sizes, addresses)))
    for plan, table in launches:  # only now, so that a refusal leaves every tensor as it was
        plan.run(table, *factors)
    for original, updated, parameter in copied:
        if original.data_ptr() != updated.data_ptr():
            original.permute(_memory_order(parameter)).copy_(updated)
    torch.autograd.graph.increment_version([*parameters, *first_moments, *second_moments])
