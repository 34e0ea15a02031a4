"""Each thread's current device, which is what "phi" without an index means.

`Tensor.to`, and so `torch.tensor`, asks PyTorch's device guard, and one written in Python always
answers phi:0. So a thread on another device turns on a dispatch key that adds the index first.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from phisdk.torch import _private
from phisdk.torch.devices import CURRENT, TYPE, index_of

aten = torch.ops.aten


def current_device() -> int:
    return CURRENT.index


def set_device(device: Any) -> None:
    previous, CURRENT.index = CURRENT.index, index_of(device)
    _switch_key()
    if CURRENT.index != previous:
        _private.forget_fake_results()
    if torch.is_inference_mode_enabled():
        _outlast_inference_mode()


def _switch_key() -> None:
    _private.include_indexing_key(CURRENT.index != 0)


@functools.cache
def _outlast_inference_mode() -> None:
    """On exit, inference mode puts the thread's dispatch keys back as it found them."""
    _private.after_inference_mode(_switch_key)


def _indexed(value: Any) -> Any:
    is_bare = isinstance(value, torch.device) and value.type == TYPE and value.index is None
    return torch.device(TYPE, CURRENT.index) if is_bare else value


def _to(op: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    with _private.without_indexing_key():
        return op(*map(_indexed, args), **{name: _indexed(v) for name, v in kwargs.items()})


KERNELS = {op: functools.partial(_to, op) for op in (aten.to.device, aten.to.dtype_layout)}
