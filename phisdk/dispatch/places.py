"""What users ask of a device, by its place."""

from __future__ import annotations

from typing import Any

from phisdk.core.device import MemoryStats
from phisdk.core.place import Place
from phisdk.dispatch.discovery import get_runtime


def get_device(place: str | Place) -> Any:
    """The plugin's own `Device` object."""
    return get_runtime(place).device


def synchronize(place: str | Place) -> None:
    """Wait for the device's queued work, and raise any error that it met."""
    get_runtime(place).synchronize()


def memory_stats(place: str | Place) -> MemoryStats:
    return get_runtime(place).memory_stats()


def empty_cache(place: str | Place) -> None:
    """Give back the memory that no tensor uses."""
    get_runtime(place).empty_cache()
