"""`torch.phi`, the counterpart of `torch.cuda`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from phisdk.core.errors import UnavailableError
from phisdk.core.runtime import Runtime
from phisdk.dispatch.discovery import get_backend
from phisdk.torch import accounts, current, streams
from phisdk.torch.devices import PLACES, RUNTIMES, TYPE, index_of, place_of
from phisdk.torch.generators import DEFAULTS

# Activation checkpointing replays a device's random numbers only if this is set.
_initialized = True


def is_available() -> bool:
    return True


is_initialized = is_available


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    """How many places `phisdk.torch.device` has been asked for."""
    return len(PLACES)


current_device, set_device = current.current_device, current.set_device


@contextmanager
def device(device: Any) -> Iterator[None]:
    previous = current_device()
    set_device(device)
    try:
        yield
    finally:
        set_device(previous)


def get_device_name(device: Any = None) -> str:
    place = place_of(device)
    return get_backend(place).device.describe(place.index)


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    total_memory: int | None
    """Bytes; None if the plugin does not state its capacity."""
    place: str


def get_device_properties(device: Any = None) -> DeviceProperties:
    runtime = _runtime(device)
    return DeviceProperties(get_device_name(device), runtime.device.capacity, str(runtime.place))


def _runtime(device: Any) -> Runtime:
    return RUNTIMES[index_of(device)]


def synchronize(device: Any = None) -> None:
    _runtime(device).synchronize()


Stream, Event = streams.Stream, streams.Event
current_stream = default_stream = Stream


def stream(chosen: torch.Stream | None) -> AbstractContextManager[None]:
    return device(chosen and chosen.device)


def set_stream(chosen: torch.Stream) -> None:
    set_device(chosen.device)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def empty_cache() -> None:
    for runtime in RUNTIMES:
        if not runtime.lost:
            runtime.empty_cache()


def memory_allocated(device: Any = None) -> int:
    return _runtime(device).memory_stats().allocated


def max_memory_allocated(device: Any = None) -> int:
    return _runtime(device).memory_stats().peak


def memory_reserved(device: Any = None) -> int:
    return _runtime(device).memory_stats().reserved


def max_memory_reserved(device: Any = None) -> int:
    return _runtime(device).memory_stats().peak_reserved


def mem_get_info(device: Any = None) -> tuple[int, int]:
    """Free and total bytes."""
    hardware = _runtime(device).device
    capacity, available = hardware.capacity, hardware.available_memory()
    if capacity is None:
        raise UnavailableError(f"{place_of(device)} does not state its capacity")
    return capacity - memory_reserved(device) if available is None else available, capacity


def reset_peak_memory_stats(device: Any = None) -> None:
    _runtime(device).reset_peak()


def reset_accumulated_memory_stats(device: Any = None) -> None:
    _runtime(device).reset_totals()


def memory_stats_as_nested_dict(device: Any = None) -> dict[str, Any]:
    return accounts.nested(_runtime(device))


def memory_stats(device: Any = None) -> dict[str, int]:
    return dict(accounts.flattened(memory_stats_as_nested_dict(device)))


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    """There is only one pool, so `abbreviated` has nothing to leave out."""
    return accounts.summary(_runtime(device), f"{TYPE}:{index_of(device)} ({place_of(device)})")


def manual_seed(seed: int) -> None:
    DEFAULTS[place_of()].manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    for place in PLACES:
        DEFAULTS[place].manual_seed(seed)


def seed() -> None:
    DEFAULTS[place_of()].seed()


def seed_all() -> None:
    manual_seed_all(DEFAULTS[place_of()].seed())


def initial_seed() -> int:
    return DEFAULTS[place_of()].initial_seed()


def get_rng_state(device: Any = None) -> torch.Tensor:
    return DEFAULTS[place_of(device)].get_state()


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    DEFAULTS[place_of(device)].set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(len(PLACES))]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
