"""What a plan knows of a tensor, and arithmetic on shapes."""

import math
from collections.abc import Sequence
from typing import NamedTuple, overload

import torch

Ints = tuple[int, ...]

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# Leaves room for the masked lanes of a tile that overhangs the end.
_LARGEST_32_BIT_SPAN = 2**31 - 2**24


class Spec(NamedTuple):
    """A tensor without its data. Strides count elements."""

    shape: Ints
    strides: Ints
    dtype: torch.dtype

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: torch.dtype) -> "Spec":
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(tuple(shape), strides, dtype)

    @overload
    @classmethod
    def of(cls, tensor: None) -> None: ...
    @overload
    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Spec": ...
    @classmethod
    def of(cls, tensor: torch.Tensor | None) -> "Spec | None":
        return None if tensor is None else cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        return 1 + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))

    @property
    def is_dense(self) -> bool:
        return self.numel <= 1 or collapse(self.shape, self.strides)[1] == [(1,)]

    def broadcast_to(self, shape: Ints, name: str) -> "Spec":
        missing = len(shape) - len(self.shape)
        if missing < 0 or any(
            n not in (1, m) for n, m in zip(self.shape, shape[missing:], strict=True)
        ):
            raise ValueError(f"{name} has shape {self.shape}, which does not broadcast to {shape}")
        strides = (0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True))
        return Spec(shape, (0,) * missing + tuple(strides), self.dtype)

    def permute(self, *order: int) -> "Spec":
        shape, strides = (tuple(values[axis] for axis in order) for values in self[:2])
        return Spec(shape, strides, self.dtype)


def collapse(shape: Ints, *strides: Ints) -> tuple[Ints, list[Ints]]:
    """Drop axes of size one, and merge neighbours that every operand steps through evenly."""
    sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in strides]
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        pairs = list(zip(merged, strides, strict=True))
        if sizes and all(kept[-1] == own[axis] * size for kept, own in pairs):
            sizes[-1] *= size
            for kept, own in pairs:
                kept[-1] = own[axis]
        else:
            sizes.append(size)
            for kept, own in pairs:
                kept.append(own[axis])
    if not sizes:
        return (1,), [(0,) for _ in strides]
    return tuple(sizes), [tuple(kept) for kept in merged]


def needs_64_bits(*specs: Spec | None) -> bool:
    return any(max(spec.span, spec.numel) > _LARGEST_32_BIT_SPAN for spec in specs if spec)


def allows_wide_loads(spec: Spec) -> bool:
    """Whether each run along the last axis is whole 128-bit words, given an aligned start."""
    outer = zip(spec.shape[:-1], spec.strides[:-1], strict=True)
    steps = (spec.shape[-1], *(stride for size, stride in outer if size > 1))
    return spec.strides[-1] == 1 and all(n * spec.dtype.itemsize % 16 == 0 for n in steps)


def require_floats(**specs: Spec | None) -> None:
    for name, spec in specs.items():
        if spec and spec.dtype not in FLOATS:
            raise TypeError(f"{name} must be float32, float16 or bfloat16, not {spec.dtype}")


def require_dtype(dtype: torch.dtype, **specs: Spec) -> None:
    for name, spec in specs.items():
        if spec.dtype != dtype:
            raise TypeError(f"{name} must be {dtype} like the other operands, not {spec.dtype}")


def require_shape(shape: Ints, **specs: Spec | None) -> None:
    for name, spec in specs.items():
        if spec and spec.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, not {spec.shape}")


def require_dense(numel: int, **specs: Spec | None) -> None:
    for name, spec in specs.items():
        if spec and (spec.numel != numel or not spec.is_dense):
            raise ValueError(
                f"{name} must be contiguous with {numel} elements; "
                f"it has shape {spec.shape} and strides {spec.strides}"
            )


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int, least: int = 1, most: int = 2**62) -> int:
    """The first power of two that reaches `n`, held between two others."""
    return min(max(1 << max(n - 1, 0).bit_length(), least), most)


def snug_block(n: int, most: int) -> int:
    """An interpreter's tile: few steps along `n`, and few lanes past its end."""
    block = power_of_two(n, 16, most)
    return block // 4 if block > 256 and 4 * n <= 3 * block else block
