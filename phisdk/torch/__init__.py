"""PyTorch on a plugin's device. Importing this changes nothing in PyTorch."""

from __future__ import annotations

import torch

from phisdk.core.place import Place
from phisdk.torch.devices import place_of
from phisdk.torch.tensors import unwrap, wrap

__all__ = ["device", "place_of", "unwrap", "wrap"]


def device(place: str | Place = "sim") -> torch.device:
    """The `torch.device("phi", n)` for a place. The first call registers the device type.

    Places are numbered in the order in which they are first asked for.
    """
    from phisdk.torch.registration import open_device

    return open_device(Place(place))
