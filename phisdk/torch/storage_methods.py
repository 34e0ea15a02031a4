"""The methods of `torch.UntypedStorage` that need a C++ allocator or follow a raw address.

Left alone they would crash on a phi storage. Every other storage gets PyTorch's own method.
"""

from __future__ import annotations

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeAlias

import torch
from torch.multiprocessing.reductions import reduce_storage

import phisdk.torch
from phisdk.core.errors import NoKernelError
from phisdk.torch import _private, storages
from phisdk.torch.devices import TYPE, place_of
from phisdk.torch.errors import entry_point

Storage: TypeAlias = torch.UntypedStorage


def _construct(cls: type, *args: Any, **kwargs: Any) -> Storage:
    device = kwargs.get("device")
    if device is None or torch.device(device).type != TYPE:
        return _private.StorageBase.__new__(cls, *args, **kwargs)
    content = args[0] if args else kwargs.get("size", kwargs.get("sequence", 0))
    make = torch.empty if isinstance(content, int) else torch.tensor
    return make(content, dtype=torch.uint8, device=device).untyped_storage()


def _on_a_copy(method: Callable[..., Any], writes: bool) -> Callable[..., Any]:
    def staged(storage: Storage, *args: Any) -> Storage:
        copy = storage.cpu()
        method(copy, *args)
        return storage.copy_(copy) if writes else storage

    return staged


def _refuse_sharing(storage: Storage, *args: Any) -> None:
    raise NoKernelError(f"memory on {storage.device} cannot be shared between processes")


def _override(name: str, ours: Callable[..., Any]) -> None:
    theirs = getattr(Storage, name)

    def method(storage: Storage, *args: Any, **kwargs: Any) -> Any:
        return (ours if storage.device.type == TYPE else theirs)(storage, *args, **kwargs)

    method.__name__, method.__doc__ = name, theirs.__doc__
    setattr(Storage, name, method)


def _send(storage: Storage) -> tuple[Any, ...]:
    """Another process gets a copy, on the same place."""
    if storage.device.type != TYPE:
        return reduce_storage(storage)
    return _receive, (str(place_of(storage.device)), storage.cpu())


def _receive(place: str, storage: Storage) -> Storage:
    return storage.to(device=phisdk.torch.device(place))


def install() -> None:
    Storage.__new__ = staticmethod(_construct)
    _override("new", lambda storage: Storage(device=storage.device))
    _override("resize_", entry_point(storages.resize_storage))
    _override("share_memory_", _refuse_sharing)
    for name, writes in _private.RAW_STORAGE_METHODS.items():
        _override(name, _on_a_copy(getattr(Storage, name), writes))
    ForkingPickler.register(Storage, _send)
