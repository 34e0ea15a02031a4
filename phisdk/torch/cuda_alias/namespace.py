"""`torch.cuda`, answered by `torch.phi`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from phisdk.torch import _private, module
from phisdk.torch.cuda_alias.names import aliased
from phisdk.torch.devices import TYPE
from phisdk.torch.integrations import ADAPTERS

_SAME = """
    current_device set_device device get_device_name synchronize
    Stream Event current_stream default_stream stream set_stream is_bf16_supported
    empty_cache mem_get_info memory_allocated max_memory_allocated memory_reserved
    max_memory_reserved memory_stats memory_stats_as_nested_dict memory_summary
    reset_peak_memory_stats reset_accumulated_memory_stats
    manual_seed manual_seed_all seed seed_all initial_seed
    get_rng_state set_rng_state get_rng_state_all set_rng_state_all
"""
_CAPABILITY = (8, 0)
"""Programs ask for it to learn whether bfloat16 works, and this is the first at which it does."""
_OTHERS: dict[str, Any] = {
    "get_device_capability": lambda device=None: _CAPABILITY,
    "get_device_properties": lambda device=None: SimpleNamespace(
        **vars(module.get_device_properties(device)), major=_CAPABILITY[0], minor=_CAPABILITY[1]
    ),
    "init": lambda: None,
    "ipc_collect": lambda: None,
    "is_current_stream_capturing": lambda: False,
    "reset_max_memory_allocated": module.reset_peak_memory_stats,
}
_NOT_MISLED = {"torch", "bitsandbytes", *(name.partition(".")[0] for name in ADAPTERS)}
"""These would go on to load CUDA's libraries, and they find the phi device under its own name."""


def _for_programs(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    """Answers with `ours`, except to the packages that must know that there is no CUDA."""

    @functools.wraps(theirs)
    def answer(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        package = caller.partition(".")[0]
        must_know = package in _NOT_MISLED or package.startswith("phisdk")
        if must_know and caller != _private.DYNAMO_CALLS:
            return theirs(*args, **kwargs)
        return ours(*args, **kwargs)

    return answer


def _of_autocast(query: Callable[..., Any]) -> Callable[..., Any]:
    return _for_programs(lambda device_type="cuda": query(aliased(device_type)), query)


def install() -> None:
    for name, value in ({name: getattr(module, name) for name in _SAME.split()} | _OTHERS).items():
        for namespace in (torch.cuda, torch.cuda.memory, torch.cuda.random):
            if namespace is torch.cuda or name in namespace.__dict__.get("__all__", ()):
                setattr(namespace, name, value)
    for name in ("is_available", "is_initialized", "device_count"):
        setattr(torch.cuda, name, _for_programs(getattr(module, name), getattr(torch.cuda, name)))
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, lambda *message: None)
    is_cuda = _for_programs(lambda x: x.device.type == TYPE, torch.Tensor.is_cuda.__get__)
    torch.Tensor.is_cuda = property(is_cuda)
    ADAPTERS[_private.DYNAMO_TENSORS] = functools.partial(_private.trace_as_cuda, TYPE)
    torch.is_autocast_enabled = _of_autocast(torch.is_autocast_enabled)
    torch.get_autocast_dtype = _of_autocast(torch.get_autocast_dtype)
    has_nccl = torch.distributed.is_nccl_available
    torch.distributed.is_nccl_available = _for_programs(module.is_available, has_nccl)
