"""The arguments of a Triton launch: finding those that reach the kernel, and their memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from triton.runtime.jit import TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

from phisdk.core.storage import Storage

_ROUNDS_TO_TF32 = hasattr(TensorDescriptor, "round_f32_to_tf32")


def flattened(kinds: Iterable[Any], values: Iterable[Any]) -> Iterator[Any]:
    """One value for each parameter of the TTIR: no constants, no tuples and no descriptors."""
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from flattened(kind, value)
        elif kind.startswith("tensordesc"):
            sizes = [*value.shape, *value.strides]
            flags = [
                value.padding == "nan",
                *[value.round_f32_to_tf32 for _ in range(_ROUNDS_TO_TF32)],
            ]
            yield from (value.base, *sizes, *flags, *sizes)
        elif kind != "constexpr":
            yield value


def flat_kinds(kinds: Iterable[Any]) -> Iterator[str]:
    """The type of each value that `flattened` gives. A pointer's starts with a star."""
    for kind in kinds:
        if isinstance(kind, tuple):
            yield from flat_kinds(kind)
        elif kind.startswith("tensordesc"):
            rank = kind.partition("[")[2].partition("]")[0].count(",") + 1
            yield from ("*", *["i64"] * (4 * rank + 1 + _ROUNDS_TO_TF32))
        elif kind != "constexpr":
            yield kind


def with_addresses(kind: Any, value: Any, address: Callable[[Any], int]) -> Any:
    """An argument with `address(tensor)` in the place of each tensor."""
    if isinstance(kind, tuple):
        return tuple(with_addresses(*pair, address) for pair in zip(kind, value, strict=True))
    if kind.startswith("tensordesc"):
        start = address(value.base)
        base = SimpleNamespace(data_ptr=lambda: start, dtype=value.base.dtype)
        return SimpleNamespace(**vars(value) | {"base": base})
    return address(value) if kind.startswith("*") else value


class Pointer(NamedTuple):
    storage: Storage | None
    """None in the host's memory."""
    offset: int
    """In bytes. In the host's memory it is the address."""
    extent: tuple[int, int] | None = None
    """The addresses of the host memory that it lies in, if those are known."""

    def may_overlap(self, other: Pointer) -> bool:
        if self.storage or other.storage:
            return self.storage is other.storage
        if not (self.extent and other.extent):
            return True
        return self.extent[0] < other.extent[1] and other.extent[0] < self.extent[1]


class Tensors:
    """What the driver knows of PyTorch's tensors. Opening a device sets both of its functions."""

    def __init__(self) -> None:
        self.memory_of: Callable[[torch.Tensor], Storage | None] = lambda tensor: None
        self.current_device: Callable[[], torch.device] = lambda: torch.device("cpu")

    def pointer(self, value: Any) -> Pointer:
        tensor = value.base if isinstance(value, TensorWrapper) else value
        if not isinstance(tensor, torch.Tensor):
            return Pointer(None, value if isinstance(value, int) else value.data_ptr())
        if tensor.is_cpu:
            whole = tensor.untyped_storage()
            start = whole.data_ptr()
            return Pointer(None, tensor.data_ptr(), (start, start + whole.nbytes()))
        if storage := self.memory_of(tensor):
            return Pointer(storage, tensor.storage_offset() * tensor.itemsize)
        raise ValueError(f"phisdk's Triton driver cannot reach a tensor on {tensor.device}")

    def any_on_device(self, values: Sequence[Any]) -> bool:
        for value in values:
            if isinstance(value, tuple):
                if self.any_on_device(value):
                    return True
            elif isinstance(value, (TensorWrapper, TensorDescriptor)):
                if self.any_on_device([value.base]):
                    return True
            elif isinstance(value, torch.Tensor) and value.device.type == "phi":
                return True
        return False
