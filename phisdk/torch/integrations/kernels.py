"""Lets pretrained transformers models change mode on a phi device.

In `train()` and `eval()` they ask the `kernels` package for faster layers, and it raises for a
device type that it does not list. Past that check it finds none, and keeps the model's own.
"""

from __future__ import annotations

from typing import Any

from phisdk.torch.devices import TYPE

_CHECK = "_validate_device_type"


def adapt_package(package: Any) -> None:
    scope = getattr(getattr(package, "kernelize", None), "__globals__", {})
    if check := scope.get(_CHECK):
        scope[_CHECK] = lambda device_type: None if device_type == TYPE else check(device_type)
