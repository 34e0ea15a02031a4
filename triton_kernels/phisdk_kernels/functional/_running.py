"""Plan for the tensors at hand, and run."""

from collections.abc import Callable
from typing import Any

import torch

from ..launch import Plan, Spec, machine_for


def run(planner: Callable[..., Plan], *tensors: torch.Tensor | None, **options: Any) -> None:
    """For plans whose `run` takes the tensors in the order of their specs."""
    plan_for(planner, *tensors, **options).run(*tensors)


def plan_for(planner: Callable[..., Plan], *tensors: torch.Tensor | None, **options: Any) -> Plan:
    present = [tensor for tensor in tensors if tensor is not None]
    if any(tensor.is_neg() for tensor in present):
        raise ValueError("a lazily negated tensor needs resolve_neg() first")
    return planner(machine_for(present[0].device), *map(Spec.of, tensors), **options)


def dense(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.contiguous()


def tracked(*tensors: torch.Tensor | None) -> bool:
    """Autograd's bookkeeping costs more than a launch, so inference goes around it."""
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
