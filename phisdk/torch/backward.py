"""Autograd with a device whose guard is written in Python."""

from __future__ import annotations

from typing import Any

import torch

from phisdk.torch import _private


class Guard(_private.DeviceGuard):
    def type_(self) -> Any:
        return _private.DEVICE_TYPE


class Engine(_private.Engine):
    """Runs backward in the thread that asked for it.

    PyTorch would start one thread, for `phi:0` alone, outside the caller's `config` and `trace`.
    """

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return super().run_backward(*args, **kwargs)
