"""What PyTorch spells out before a graph reaches us: only ops that the ATen table lacks."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from phisdk.torch._private import Overload, overloads
from phisdk.torch.aten import DECOMPOSITIONS, LOWERINGS, VIEWS, Decline
from phisdk.torch.compile import _private

_FOREACH = """add sub mul div neg abs sqrt rsqrt reciprocal sign exp log pow lerp addcmul addcdiv
    maximum minimum clamp_min clamp_max copy"""
# What PyTorch's own composites choose for CUDA tensors.
_VENDOR = "cudnn_batch_norm cudnn_batch_norm_backward miopen_batch_norm_backward _fused_rms_norm"


@cache
def decompositions() -> dict[Overload, Callable[..., Any]]:
    vendor = [op for name in _VENDOR.split() for op in overloads(name)]
    table = {**_private.core_aten_decompositions(), **_private.get_decompositions(vendor)}
    for name in _FOREACH.split():
        forms = [op for op in overloads(f"_foreach_{name}") if "out" not in op.name()]
        table |= dict.fromkeys(forms, partial(_each, name))
    table |= {op: partial(_unless_declined, rule) for op, rule in DECOMPOSITIONS.items()}
    table[_private.FUSED_MULTIPLY_ADD] = lambda a, b, c: a * b + c
    table[torch.ops.prims.convert_element_type.default] = lambda x, dtype: x.to(dtype, copy=True)
    return {op: rule for op, rule in table.items() if op not in LOWERINGS and op not in VIEWS}


def _unless_declined(rule: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        return rule(*arguments, **options)
    except Decline:
        return NotImplemented


def _each(name: str, *arguments: Any, **options: Any) -> Any:
    """An optimizer's op on lists, one tensor at a time, so that each parameter's update fuses."""
    if name in ("addcmul", "addcdiv") and isinstance(arguments[-1], torch.Tensor):
        return NotImplemented
    count = next(len(x) for x in arguments if isinstance(x, (list, tuple)))
    columns = [x if isinstance(x, (list, tuple)) else [x] * count for x in arguments]
    function = getattr(
        torch.ops.aten, {"maximum": "clamp_min", "minimum": "clamp_max"}.get(name, name)
    )
    if name in ("addcmul", "addcdiv") and len(columns) == 4:
        return [function(*row[:3], value=row[3]) for row in zip(*columns, strict=True)]
    return [function(*row, **options) for row in zip(*columns, strict=True)]
