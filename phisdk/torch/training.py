"""The fused optimizers and the gradient scaler's ops, out of ops that stay on the device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from phisdk.torch.aten._table import overloads

Tensors = list[Tensor]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.itemsize < 4 else tensor


@contextmanager
def _in_float32(index: int, *groups: Tensors) -> Iterator[list[Tensors]]:
    """One parameter's tensors. Fused optimizers compute in float32 and round once."""
    narrow = [group[index : index + 1] for group in groups]
    wide = [[_widened(tensor) for tensor in group] for group in narrow]
    yield wide
    for targets, results in zip(narrow, wide, strict=True):
        if targets and targets[0] is not results[0]:
            targets[0].copy_(results[0])


def _fused(update: Callable[..., None]) -> Callable[..., None]:
    """What the fused optimizers share: skipping a step that overflowed, and unscaling."""

    def step(
        params: Tensors,
        grads: Tensors,
        *state: Tensors,
        lr: Any,
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
        **options: Any,
    ) -> None:
        if not params or (found_inf is not None and found_inf.item() == 1):
            return
        if grad_scale is not None:
            for grad in grads:
                grad.copy_(_widened(grad) / grad_scale.reshape(()))
        update(params, grads, *state, lr=float(lr), foreach=False, fused=False, **options)

    return step


def _steps_before(steps: Tensors) -> list[Tensors]:
    """PyTorch's unfused updates count the step themselves, on the CPU."""
    return [[count] for count in torch.stack([step.reshape(()) for step in steps]).cpu() - 1]


def _adam(params: Tensors, grads: Tensors, *state: Tensors, **options: Any) -> None:
    for index, step in enumerate(_steps_before(state[-1])):
        with _in_float32(index, params, *state[:-1]) as (param, *moments):
            adam(param, [_widened(grads[index])], *moments, step, **options)


def _adagrad(
    params: Tensors, grads: Tensors, sums: Tensors, steps: Tensors, **options: Any
) -> None:
    for index, step in enumerate(_steps_before(steps)):
        with _in_float32(index, params, sums) as (param, total):
            adagrad(param, [_widened(grads[index])], total, step, **options)


def _sgd(
    params: Tensors, grads: Tensors, momenta: Tensors, is_first_step: bool, **options: Any
) -> None:
    for index, grad in enumerate(grads):
        with _in_float32(index, params, momenta) as (param, momentum):
            buffers = [None] if is_first_step else momentum
            sgd(param, [_widened(grad)], buffers, **options)
            if is_first_step and momentum:
                momentum[0].copy_(buffers[0])


def _check_and_unscale(grads: Tensors, found_inf: Tensor, inverse_scale: Tensor) -> None:
    for grad in grads:
        found_inf.masked_fill_(~grad.isfinite().all(), 1)
        grad.copy_(_widened(grad) * inverse_scale.reshape(()))


def _update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    overflowed, successes = found_inf.reshape(()) != 0, streak.reshape(()) + 1
    due, grown = successes == interval, scale * growth
    kept = torch.where(due & grown.isfinite(), grown, scale)
    scale.copy_(torch.where(overflowed, scale * backoff, kept))
    streak.copy_(successes.masked_fill(overflowed | due, 0))
    return scale


_UPDATES: dict[str, Callable[..., Any]] = {
    "_fused_adam_ _fused_adam_.tensor_lr": _fused(_adam),
    "_fused_adamw_ _fused_adamw_.tensor_lr": _fused(partial(_adam, decoupled_weight_decay=True)),
    "_fused_adagrad_ _fused_adagrad_.tensor_lr": _fused(_adagrad),
    "_fused_sgd_ _fused_sgd_.tensor_lr": _fused(_sgd),
    "_amp_foreach_non_finite_check_and_unscale_": _check_and_unscale,
    "_amp_update_scale_": _update_scale,
}
DECOMPOSITIONS = {op: update for names, update in _UPDATES.items() for op in overloads(names)}
