"""`torch.accelerator` and pinned memory, which PyTorch otherwise asks of a C++ backend."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from phisdk.torch import _private, module
from phisdk.torch.devices import TYPE, place_of
from phisdk.torch.generators import DEFAULTS


def _exchange_device(index: int) -> int:
    previous = module.current_device()
    module.set_device(index)
    return previous


def install() -> None:
    _private.hide_from_data_parallel(TYPE)
    _private.replace_accelerator_calls(
        synchronizeDevice=module.synchronize,
        getStream=module.current_stream,
        setStream=module.set_stream,
        getDeviceIndex=module.current_device,
        setDeviceIndex=module.set_device,
        exchangeDevice=_exchange_device,
        maybeExchangeDevice=_exchange_device,
        isAllocatorInitialized=module.is_available,
        emptyHostCache=lambda: None,
        emptyCache=module.empty_cache,
        getDeviceStats=module.memory_stats_as_nested_dict,
        resetPeakStats=module.reset_peak_memory_stats,
        resetAccumulatedStats=module.reset_accumulated_memory_stats,
        getMemoryInfo=module.mem_get_info,
        getDefaultGenerator=lambda index: DEFAULTS[place_of(index)],
    )


def pin_memory(tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
    """Plugins copy from ordinary host memory, so pinning is a copy and a mark."""
    return _marked(tensor.clone())


def _marked(tensor: torch.Tensor) -> torch.Tensor:
    tensor.untyped_storage().pinned = True
    return tensor


def _allocate(op: Any, *args: Any, pin_memory: bool | None = None, **kwargs: Any) -> torch.Tensor:
    with _private.pinning_key(False):
        made = op(*args, **kwargs)
    return _marked(made) if pin_memory else made


def is_pinned(tensor: torch.Tensor, device: Any = None) -> bool:
    return hasattr(tensor.untyped_storage(), "pinned")


CPU_KERNELS = {
    torch.ops.aten._pin_memory.default: pin_memory,
    torch.ops.aten.is_pinned.default: is_pinned,
}
PINNING_KERNELS = {
    op: partial(_allocate, op)
    for op in (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default)
}
"""For `pin_memory=True`. Every allocation would pay for them, so they have a key of their own."""
