"""Which place each `torch.device("phi", n)` stands for."""

from __future__ import annotations

import threading
from typing import Any

import torch

from phisdk.core.errors import InvalidArgumentError, LimitError, UnavailableError
from phisdk.core.place import Place
from phisdk.core.runtime import Runtime

TYPE = "phi"
MAX_DEVICES = 127
"""PyTorch keeps a device's index in one signed byte."""

PLACES: list[Place] = []
"""By device index. It only ever grows."""
RUNTIMES: list[Runtime] = []
"""Those of the places."""
_BY_DEVICE: dict[torch.device, Place] = {}


class _Current(threading.local):
    index = 0


CURRENT = _Current()
"""What "phi" without an index means in this thread."""


def add_place(runtime: Runtime) -> None:
    if len(PLACES) == MAX_DEVICES:
        raise LimitError(f"PyTorch can address at most {MAX_DEVICES} places")
    _BY_DEVICE[torch.device(TYPE, len(PLACES))] = runtime.place
    RUNTIMES.append(runtime)
    PLACES.append(runtime.place)


def index_of(device: Any = None) -> int:
    """The index of a device given as a `torch.device`, its name, a number or None."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != TYPE:
            raise InvalidArgumentError(f"expected a {TYPE} device, not {device}")
        device = device.index
    index = CURRENT.index if device is None else device
    if not 0 <= index < len(PLACES):
        known = ", ".join(f"{TYPE}:{i} is {place}" for i, place in enumerate(PLACES))
        raise UnavailableError(
            f"there is no {TYPE}:{index} ({known}); get a device from phisdk.torch.device(place)"
        )
    return index


def place_of(device: Any = None) -> Place:
    """The place behind a phi device."""
    return _BY_DEVICE.get(device) or PLACES[index_of(device)]


def device_of(place: Place) -> torch.device:
    if place not in PLACES:
        raise UnavailableError(f"call phisdk.torch.device({str(place)!r}) first")
    return torch.device(TYPE, PLACES.index(place))
