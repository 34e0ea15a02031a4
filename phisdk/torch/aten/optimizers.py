"""The fused optimizer steps, one kernel a parameter, and the two ops of the gradient scaler."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from phisdk import ops
from phisdk.core.tensor import Tensor
from phisdk.ops import scalar as s
from phisdk.ops._declare import require
from phisdk.ops.scalar import Expr
from phisdk.torch.aten._arguments import widened
from phisdk.torch.aten._table import lowers

Tensors = Sequence[Tensor]


@dataclass(frozen=True)
class _Step:
    """The body of a `fused` op that takes a gradient, `count` tensors to update, then settings.

    `rule` gives their new values. Nothing changes where the scaler has found an infinity.
    """

    rule: Any
    flags: tuple[bool, ...]
    count: int
    maximize: bool

    def __call__(self, grad: Expr, found_inf: Expr, *operands: Expr) -> tuple[Expr, ...]:
        old, wide = operands[: self.count], grad.dtype.compute
        values = [x.to(wide) for x in (-grad if self.maximize else grad, *operands)]
        new = self.rule(*self.flags, *values)
        skipped = found_inf.to(wide).eq(1)
        return tuple(s.where(skipped, a, b).to(a.dtype) for a, b in zip(old, new, strict=True))


def _unscaled(grad: Expr, scale: Expr, found_inf: Expr) -> Expr:
    return s.where(found_inf.to(scale.dtype).eq(1), grad, grad / scale).to(grad.dtype)


def _update(
    rule: Any,
    flags: tuple[bool, ...],
    grads: Tensors,
    groups: Sequence[Tensors],
    *settings: Any,
    maximize: bool,
    steps: Sequence[Tensors] = (),
    grad_scale: Any = None,
    found_inf: Any = None,
) -> None:
    require({len(grads)} == set(map(len, groups)), "the lists of tensors differ in length")
    body, found_inf = _Step(rule, flags, len(groups), maximize), _scalar(found_inf, 0)
    for i, (grad, *tensors) in enumerate(zip(grads, *groups, strict=True)):
        if grad_scale is not None:
            ops.fused(_unscaled, grad, _scalar(grad_scale), found_inf, out=grad)
        given = [_scalar(value) for value in (*(step[i] for step in steps), *settings)]
        out = tensors if len(tensors) > 1 else tensors[0]
        ops.fused(body, grad, found_inf, *tensors, *given, outputs=len(tensors), out=out)


def _scalar(value: Any, default: Any = None) -> Any:
    return value.reshape(()) if isinstance(value, Tensor) else default if value is None else value


def _adam(decoupled: bool, grad: Expr, x: Expr, first: Expr, second: Expr, *rest: Expr) -> Any:
    *peak, step, lr, log_beta1, log_beta2, decay, eps = rest
    x, grad = (x * (1 - lr * decay), grad) if decoupled else (x, grad + decay * x)
    # 1 - beta ** step, from logarithms: float32 holds too few digits of a beta near 1.
    first = first - s.expm1(log_beta1) * (grad - first)
    second = second * s.exp(log_beta2) - s.expm1(log_beta2) * grad * grad
    peak = [s.maximum(highest, second) for highest in peak]
    spread = s.sqrt((peak or [second])[0] / -s.expm1(step * log_beta2)) + eps
    return x + lr / s.expm1(step * log_beta1) * first / spread, first, second, *peak


def _fused_adam(
    decoupled: bool,
    parameters: Tensors,
    grads: Tensors,
    *state: Tensors,
    lr: Any,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    **options: Any,
) -> None:
    scaled = any(options.get(name) is not None for name in ("grad_scale", "found_inf"))
    special = scaled or amsgrad or options["maximize"] or isinstance(lr, Tensor)
    if decoupled and parameters and not special:
        ops.adamw_(parameters, grads, *state[:2], state[3], lr, beta1, beta2, eps, weight_decay)
        return
    logs = [math.log(beta) if beta else -math.inf for beta in (beta1, beta2)]
    groups = parameters, *state[: 2 + amsgrad]
    _update(
        _adam, (decoupled,), grads, groups, lr, *logs, weight_decay, eps, steps=state[3:], **options
    )


lowers("_fused_adam_ _fused_adam_.tensor_lr")(partial(_fused_adam, False))
lowers("_fused_adamw_ _fused_adamw_.tensor_lr")(partial(_fused_adam, True))


def _sgd(nesterov: bool, is_first: bool, grad: Expr, x: Expr, *rest: Expr) -> Any:
    *velocity, lr, decay, momentum, dampening = rest
    grad = grad + decay * x
    velocity = [grad if is_first else momentum * old + (1 - dampening) * grad for old in velocity]
    if velocity:
        grad = grad + momentum * velocity[0] if nesterov else velocity[0]
    return x - lr * grad, *velocity


@lowers("_fused_sgd_ _fused_sgd_.tensor_lr")
def fused_sgd(
    parameters: Tensors,
    grads: Tensors,
    velocities: Tensors,
    *,
    weight_decay: float,
    momentum: float,
    lr: Any,
    dampening: float,
    nesterov: bool,
    is_first_step: bool,
    **options: Any,
) -> None:
    groups = [parameters, velocities] if momentum else [parameters]
    settings = lr, weight_decay, momentum, dampening
    _update(_sgd, (nesterov, is_first_step), grads, groups, *settings, **options)


def _adagrad(grad: Expr, x: Expr, total: Expr, step: Expr, *settings: Expr) -> Any:
    lr, lr_decay, decay, eps = settings
    grad = grad + decay * x
    total = total + grad * grad
    return x - lr / (1 + (step - 1) * lr_decay) * grad / (s.sqrt(total) + eps), total


@lowers("_fused_adagrad_ _fused_adagrad_.tensor_lr")
def fused_adagrad(
    parameters: Tensors,
    grads: Tensors,
    totals: Tensors,
    steps: Tensors,
    *,
    lr: Any,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    **options: Any,
) -> None:
    settings = lr, lr_decay, weight_decay, eps
    _update(_adagrad, (), grads, [parameters, totals], *settings, steps=[steps], **options)


@lowers("_amp_foreach_non_finite_check_and_unscale_")
def check_and_unscale(grads: Tensors, found_inf: Tensor, inverse_scale: Any) -> None:
    for grad in grads:
        ops.where(ops.all(ops.isfinite(grad)), found_inf, 1, out=found_inf)
        ops.copy_(grad, widened(grad) * _scalar(inverse_scale))


def _next_scale(scale: Expr, streak: Expr, found_inf: Expr, *settings: Expr) -> tuple[Expr, Expr]:
    growth, backoff, interval = settings
    failed, due = found_inf.to(scale.dtype).ne(0), (streak + 1).eq(interval)
    grown = s.where(due & ~s.isinf(scale * growth), scale * growth, scale)
    return s.where(failed, scale * backoff, grown), s.where(failed | due, 0, streak + 1)


@lowers("_amp_update_scale_")
def update_scale(scale: Tensor, streak: Tensor, found_inf: Any, *settings: Any) -> Tensor:
    state = scale.view(()), streak.view(())
    ops.fused(_next_scale, *state, _scalar(found_inf), *settings, outputs=2, out=state)
    return scale
