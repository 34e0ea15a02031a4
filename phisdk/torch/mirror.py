"""CPU copies of a call's phi tensors, with their strides and their aliasing."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from phisdk.core.errors import NoKernelError, OutOfRangeError
from phisdk.core.place import CPU, Place
from phisdk.core.storage import Storage
from phisdk.core.transfer import copy_bytes
from phisdk.dispatch.discovery import get_runtime
from phisdk.ops.creation import copy_
from phisdk.torch import _private, host
from phisdk.torch.devices import TYPE, device_of
from phisdk.torch.storages import restride
from phisdk.torch.tensors import memory_of, over, stores, unwrap

_ALIGNMENT = 16
"""The widest element."""


@dataclass
class _Window:
    """The part of one storage that a call can reach."""

    start: int
    end: int
    written: bool
    copy: torch.UntypedStorage | None = None


class Mirror:
    def __init__(
        self, read: Iterable[torch.Tensor], written: Iterable[torch.Tensor], whole: bool = False
    ) -> None:
        """With `whole`, the copies keep their offsets, for ops that address a storage directly."""
        self._windows: dict[Storage, _Window] = {}
        self._twins: dict[int, torch.Tensor] = {}
        self._written = [tensor for tensor in written if tensor.device.type == TYPE]
        for tensor in read:
            if tensor.device.type == TYPE:
                self._cover(tensor, False, whole)
        for tensor in self._written:
            self._cover(tensor, True, whole)

    def _cover(self, tensor: torch.Tensor, written: bool, whole: bool) -> None:
        memory = memory_of(tensor.untyped_storage())
        start, end = host.byte_range(tensor)
        if end > max(start, memory.nbytes):
            raise OutOfRangeError(f"a tensor lies outside its storage of {memory.nbytes} bytes")
        start, end = (0, memory.nbytes) if whole else (start, end)
        start, end = start - start % _ALIGNMENT, min(end, memory.nbytes)
        window = self._windows.setdefault(memory, _Window(start, end, written))
        window.start, window.end = min(window.start, start), max(window.end, end)
        window.written |= written

    def on_cpu(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device.type != TYPE:
            return tensor
        if id(tensor) not in self._twins:
            memory = memory_of(tensor.untyped_storage())
            window = self._windows[memory]
            if window.copy is None:
                window.copy = _fetch(memory, window)
            offset = tensor.storage_offset() - window.start // tensor.itemsize
            twin = torch.empty(0, dtype=tensor.dtype, device="cpu")
            twin.set_(window.copy, offset, tensor.shape, tensor.stride())
            _private.set_conj(twin, tensor.is_conj())
            _private.set_neg(twin, tensor.is_neg())
            self._twins[id(tensor)] = twin
        return self._twins[id(tensor)]

    def write_back(self) -> None:
        for tensor in self._written:
            twin = self._twins[id(tensor)]
            if (twin.shape, twin.stride()) != (tensor.shape, tensor.stride()):
                restride(tensor, twin.shape, twin.stride())
            _private.set_conj(tensor, twin.is_conj())
            _store(tensor, twin)


def _fetch(memory: Storage, window: _Window) -> torch.UntypedStorage:
    nbytes = max(window.end - window.start, 0)
    if memory.runtime.place is CPU and nbytes and not window.written:
        return torch.from_numpy(memory.handle[window.start : window.end]).untyped_storage()
    fetched = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
    copy_bytes(host.borrow_memory(fetched), 0, memory, window.start, nbytes)
    return fetched.untyped_storage()


def _store(tensor: torch.Tensor, twin: torch.Tensor) -> None:
    memory, source = memory_of(tensor.untyped_storage()), host.borrow_memory(twin)
    has_gaps = source.nbytes > twin.nbytes
    plain = not (tensor.is_conj() or tensor.is_neg())
    # Another thread may be writing to the gaps, so leave them alone where a kernel can.
    if has_gaps and plain and stores(memory.runtime.place, tensor.dtype):
        copy_(unwrap(tensor), host.borrow(twin))
    else:
        copy_bytes(memory, host.byte_range(tensor)[0], source, 0, source.nbytes)


def upload(tensor: torch.Tensor, place: Place) -> torch.Tensor:
    """A copy of a CPU tensor of any dtype, with the same strides."""
    if tensor.is_sparse:
        return tensor.to(device_of(place))
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise NoKernelError(
            f"a {TYPE} device holds dense and sparse COO tensors, but no compressed sparse, "
            "quantized or strided nested ones"
        )
    if _private.is_zero_tensor(tensor):
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    tensor = tensor.resolve_conj().resolve_neg()
    source = host.borrow_memory(tensor)
    memory = get_runtime(place).allocate(source.nbytes)
    copy_bytes(memory, 0, source, 0, source.nbytes)
    return over(memory, tensor.dtype, tensor.shape, tensor.stride())
