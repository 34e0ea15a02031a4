"""`Tensor.new_tensor` and `Tensor.new`, which find their device through a C++ guard.

A guard written in Python cannot switch devices, so left alone both would always answer phi:0.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from phisdk.torch.devices import TYPE


def _on_own_device(method: Any, shares: tuple[type, ...]) -> Any:
    """Given one of `shares`, the method returns a view of it, and takes no device."""

    @functools.wraps(method)
    def construct(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        device = self.device
        takes_device = not (args and isinstance(args[0], shares))
        if device.type == TYPE and takes_device and kwargs.get("device") is None:
            kwargs["device"] = device
            if not args and method.__name__ == "new" and len(kwargs) == 1:
                args = (0,)  # With no size, it ignores the device.
        return method(self, *args, **kwargs)

    return construct


def install() -> None:
    views = torch.Tensor, torch.UntypedStorage, torch.TypedStorage
    torch.Tensor.new = _on_own_device(torch.Tensor.new, views)
    torch.Tensor.new_tensor = _on_own_device(torch.Tensor.new_tensor, ())
