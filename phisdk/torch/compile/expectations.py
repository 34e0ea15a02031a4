"""What PyTorch took each result to be when it traced the graph."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from phisdk.core.shapes import Shape, same_strides, strides_in_order
from phisdk.torch.compile._private import hint


class Expected(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    order: Shape | None
    """Its dimensions in memory, outermost first; None unless it is dense."""


def expected(traced: Any) -> Any:
    """An `Expected` for a tensor, a tuple for several results, and None for anything else."""
    if isinstance(traced, (list, tuple)):
        return tuple(map(expected, traced))
    if isinstance(traced, torch.Tensor) and traced.layout is torch.strided:
        return Expected(traced.device, traced.dtype, memory_order_of(traced))
    return None


def memory_order_of(traced: torch.Tensor) -> Shape | None:
    shape: Any = tuple(map(hint, traced.shape))
    strides: Any = tuple(map(hint, traced.stride()))
    if None in shape or None in strides:
        return tuple(range(traced.ndim))
    order = tuple(sorted(range(traced.ndim), key=lambda dim: (-strides[dim], shape[dim] == 1)))
    return order if same_strides(shape, strides, strides_in_order(shape, order)) else None
