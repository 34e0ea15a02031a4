"""Between torch tensors on phi, cuda and cpu and phisdk tensors, without a copy."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

import torch

from phisdk.core.errors import InvalidArgumentError
from phisdk.core.meta import TensorMeta
from phisdk.core.place import CPU, Place
from phisdk.core.runtime import Runtime
from phisdk.core.storage import Storage
from phisdk.core.tensor import Tensor
from phisdk.dispatch.discovery import get_runtime
from phisdk.ops.creation import from_dlpack
from phisdk.torch import host
from phisdk.torch.aten import Decline
from phisdk.torch.compile import _private
from phisdk.torch.devices import TYPE, place_of
from phisdk.torch.tensors import TORCH_DTYPES, stores, unwrap, wrap


class Memory:
    """`host` runs what is on plain CPU tensors."""

    def __init__(self, host: Place) -> None:
        device = get_runtime(host).device
        holds_tensors = getattr(device, "torch_device", None) == torch.device("cpu")
        if not (host is CPU or holds_tensors or device.shares_host_memory()):
            raise InvalidArgumentError(
                f"{host} cannot use the memory of CPU tensors; "
                f"move them to phisdk.torch.device({str(host)!r}) instead"
            )
        self.host = host
        self._borrowing = get_runtime(host) if device.shares_host_memory() else None
        self._stores = cache(stores)
        self._at_address = lru_cache(maxsize=4096)(self._unowned)

    def place_of(self, device: torch.device) -> Place:
        if device.type == TYPE:
            return place_of(device)
        if device.type == "cuda":
            index = torch.cuda.current_device() if device.index is None else device.index
            return Place("gpu", index)
        if device.type != "cpu":
            raise Decline(f"no backend runs {device} tensors")
        return self.host

    def holds(self, traced: torch.Tensor) -> bool:
        """Whether a phisdk tensor can describe one like this."""
        plain = traced.layout is torch.strided and not (traced.is_conj() or traced.is_neg())
        if not plain or traced.device.type not in (TYPE, "cuda", "cpu"):
            return False
        return self._stores(self.place_of(traced.device), traced.dtype)

    def unwatched(self, traced: Iterable[torch.Tensor]) -> list[Runtime]:
        """The devices behind plain tensors. PyTorch never asks them for the errors of kernels."""
        plain = {self.place_of(x.device) for x in traced if x.is_cpu or x.is_cuda}
        return [get_runtime(place) for place in plain - {CPU}]

    def borrow(self, tensor: Any) -> Tensor:
        if tensor.is_cpu and self.host is CPU:
            return host.borrow(tensor)
        if tensor.is_cpu and self._borrowing:
            borrowed = host.borrow(tensor)
            return Tensor(borrowed.meta.at(self.host), _moved(borrowed.storage, self._borrowing))
        if tensor.is_cpu or tensor.is_cuda:
            return from_dlpack(tensor, self.place_of(tensor.device))
        return unwrap(tensor)

    def borrow_any(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        # PyTorch's kernels may set these lazy flags where its tracing did not.
        lazy = value.is_conj() or value.is_neg()
        return self.borrow(value.resolve_conj().resolve_neg() if lazy else value)

    def borrow_weight(self, tensor: Any) -> Tensor:
        """As `borrow`, for a tensor that outlives the call and seldom moves."""
        if not (tensor.is_cpu or tensor.is_cuda):
            return unwrap(tensor)
        where = tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()
        return self._at_address(*where) if where[0] else self.borrow(tensor)

    def _unowned(self, address: int, device: Any, dtype: Any, shape: Any, strides: Any) -> Tensor:
        """It does not keep the memory alive, so remembering it cannot hold a model's weights."""
        storage = _private.storage_at(address, device, host.span(shape, strides) * dtype.itemsize)
        return self.borrow(
            torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)
        )

    def hand_over(self, tensor: Tensor, device: torch.device) -> torch.Tensor:
        if device.type == TYPE:
            return wrap(tensor)
        runtime = tensor.storage.runtime
        if runtime.arrays and tensor.place is not CPU:
            return tensor.array
        memory = tensor.handle if tensor.place is CPU else runtime.device.lend(tensor.handle)
        # PyTorch can resize only a storage that it allocated.
        storage = getattr(memory.base, "storage", None)
        if storage is None:
            storage = torch.from_numpy(memory).untyped_storage().clone()
        made = torch.empty(0, dtype=TORCH_DTYPES[tensor.dtype], device="cpu")
        return made.set_(storage, tensor.offset, tensor.shape, tensor.strides)


def allocate_result(meta: TensorMeta, runtime: Runtime) -> Tensor:
    """On the host, memory of PyTorch's own, which `hand_over` then need not copy."""
    if not (meta.place is CPU or runtime.device.shares_host_memory()):
        return Tensor.allocate(meta, runtime)
    memory = torch.empty(meta.span * meta.dtype.itemsize, dtype=torch.uint8, device="cpu")
    return Tensor(meta, _moved(host.borrow_memory(memory), runtime))


def _moved(storage: Storage, runtime: Runtime) -> Storage:
    """The host's memory, as that of a device that shares it."""
    if runtime is storage.runtime:
        return storage
    return Storage(runtime, runtime.device.borrow(storage.handle), storage.nbytes, shared=True)


def raise_late_errors(runtimes: Iterable[Runtime]) -> None:
    """Waits only after kernels that can fault: those that index, or divide integers."""
    for runtime in runtimes:
        on_cuda = getattr(runtime.device, "torch_device", torch.device("cpu")).type == "cuda"
        if runtime.late_errors.armed and not (on_cuda and torch.cuda.is_current_stream_capturing()):
            runtime.synchronize()
