"""Translating "cuda" and "nccl" wherever PyTorch takes the name of a device or a backend."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from phisdk.torch import _private, builtin_types
from phisdk.torch.devices import TYPE

_BEFORE_CUDA = 15
"""`torch.load` asks deserializers in the order of their priorities, and CUDA's is 20."""


def aliased(device: Any) -> Any:
    """A CUDA device or its name, as a phi one. Any other value stays as it is."""
    if isinstance(device, str) and device.partition(":")[0] == "cuda":
        return TYPE + device.removeprefix("cuda")
    if isinstance(device, torch.device) and device.type == "cuda":
        return torch.device(TYPE, device.index)
    return device


def _translated(args: Any, kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return tuple(map(aliased, args)), {name: aliased(value) for name, value in kwargs.items()}


def _translating(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def translate(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _translated(args, kwargs)
        return function(*args, **kwargs)

    return translate


def _translating_method(name: str) -> Callable[..., Any]:
    method = getattr(torch.Tensor, name)

    @functools.wraps(method)
    def translate(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _translated(args, kwargs)
        if torch.compiler.is_dynamo_compiling():
            return getattr(self, name)(*args, **kwargs)  # It knows the method only by its name.
        return method(self, *args, **kwargs)

    translate.__module__, translate.__qualname__ = "torch", f"Tensor.{name}"  # For pickle.
    return translate


def _cuda(
    self: torch.Tensor, device: Any = None, non_blocking: bool = False, **options: Any
) -> Any:
    return self.to(TYPE if device is None else device, non_blocking=non_blocking, **options)


def _translate_factories() -> None:
    from_data = {"tensor", "as_tensor", "asarray", "new", "new_tensor"}
    for name in sorted(_private.ops_taking_a_device() | from_data):
        for namespace, short in ((torch, name), (torch.fft, name.removeprefix("fft_"))):
            if inspect.isbuiltin(factory := vars(namespace).get(short)):
                translating = _translating(factory)
                translating.__module__, translating.__qualname__ = namespace.__name__, short
                _private.stand_in_for_builtin(translating, factory)
                setattr(namespace, short, translating)
        if name == "to" or name.startswith("new"):
            setattr(torch.Tensor, name, _translating_method(name))
    torch.Tensor.cuda = _cuda


def _translate_backend() -> None:
    parse = dist.Backend.__new__

    def backend(cls: type, name: Any) -> Any:
        # The phi group also takes CPU tensors, so it serves for "cpu:gloo,cuda:nccl" as well.
        return parse(cls, TYPE if isinstance(name, str) and "nccl" in name.lower() else name)

    dist.Backend.__new__ = staticmethod(backend)


def _restore_storage(storage: Any, location: str) -> Any:
    if aliased(location) == location:
        return None
    return torch.serialization.default_restore_location(storage, aliased(location))


def install() -> None:
    builtin_types.translate_arguments(torch.device, _translated)
    _translate_factories()
    _translate_backend()
    for cls in (torch.autocast, torch.amp.GradScaler, dist.device_mesh.DeviceMesh):
        cls.__init__ = _translating(cls.__init__)
    for name in ("custom_fwd", "custom_bwd"):
        translating = _translating(getattr(torch.amp, name))
        setattr(torch.amp, name, translating)
    torch.serialization.register_package(_BEFORE_CUDA, lambda storage: None, _restore_storage)
