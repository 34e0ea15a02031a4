"""`Tensor.new_tensor` and `Tensor.new`, which find their device through a C++ guard.

A guard written in Python cannot switch devices, so left alone both would always answer phi:0.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from phisdk.torch import _private
from phisdk.torch.devices import TYPE


def _on_own_device(method: Any) -> Any:
    name = method.__name__

    @functools.wraps(method)
    def construct(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if torch.compiler.is_dynamo_compiling():
            return getattr(self, name)(*args, **kwargs)  # It knows the method only by its name.
        with _private.without_torch_function():
            device = self.device
        if device.type != TYPE or kwargs.get("device") is not None:
            return method(self, *args, **kwargs)
        if name == "new" and not kwargs.keys() - {"device"}:
            # These forms take no device, or ignore it.
            if not args:
                return self.new_empty(0)
            if isinstance(args[0], (torch.UntypedStorage, torch.TypedStorage)):
                return self.new_empty(0).set_(*args)
            if isinstance(args[0], torch.Tensor) and len(args) == 1:
                return method(self, *args)
        return method(self, *args, **kwargs | {"device": device})

    construct.__module__, construct.__qualname__ = "torch", f"Tensor.{name}"  # For pickle.
    return construct


def install() -> None:
    torch.Tensor.new = _on_own_device(torch.Tensor.new)
    torch.Tensor.new_tensor = _on_own_device(torch.Tensor.new_tensor)
