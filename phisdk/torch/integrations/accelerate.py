"""Accelerate forms a process group only for the device types that it lists.

On any other, each rank that `torchrun` starts would train alone and believe itself the main one.
"""

from __future__ import annotations

import functools
import os
from typing import Any

import torch

from phisdk.torch import module
from phisdk.torch.devices import TYPE


def adapt_state(state: Any) -> None:
    prepare = state.PartialState._prepare_backend

    @functools.wraps(prepare)
    def prepare_backend(
        self: Any, cpu: bool = False, sagemaker_dp: bool = False, backend: str | None = None
    ) -> tuple[str | None, Any]:
        # ACCELERATE_TORCH_DEVICE has set `device`, if it is set at all.
        if cpu or (self.device is not None and self.device.type != TYPE):
            return prepare(self, cpu, sagemaker_dp, backend)
        local_rank = int(os.environ.get("LOCAL_RANK", -1))
        self.device = _choose_device(self.device, local_rank)
        if local_rank < 0:
            return prepare(self, cpu, sagemaker_dp, backend)
        if self.device.index != local_rank:
            # Otherwise DistributedDataParallel is told that the index is the local rank.
            os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"
        return backend or TYPE, state.DistributedType.MULTI_GPU

    state.PartialState._prepare_backend = prepare_backend


def _choose_device(named: torch.device | None, local_rank: int) -> torch.device:
    """It becomes the current device, whose random state is the one that Accelerate saves."""
    if named is not None and named.index is not None:
        module.set_device(named)
    elif local_rank >= 0:
        module.set_device(local_rank % module.device_count())
    return torch.device(TYPE, module.current_device())


def adapt_device_maps(modeling: Any) -> None:
    """`device_map="auto"` would pass over a device that does not state its capacity."""
    free_memory = modeling.get_accelerator_free_memory

    @functools.wraps(free_memory)
    def free_or_hosts(device_module: Any, device_index: int) -> int:
        if module.get_device_properties(device_index).total_memory is not None:
            return free_memory(device_module, device_index)
        import psutil  # Accelerate depends on it.

        return psutil.virtual_memory().available

    modeling.get_accelerator_free_memory = free_or_hosts
