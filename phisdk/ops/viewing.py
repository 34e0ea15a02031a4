"""Views under PyTorch's function names. None runs a kernel, unless a reshape has to copy."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from phisdk.core.shapes import wrap_dim
from phisdk.core.tensor import Tensor
from phisdk.ops._declare import require


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return Tensor.reshape(x, shape)


def flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    return Tensor.flatten(x, start_dim, end_dim)


def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    return Tensor.permute(x, dims)


def transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    return Tensor.transpose(x, dim0, dim1)


def squeeze(x: Tensor, dim: int | Sequence[int] = ()) -> Tensor:
    return Tensor.squeeze(x, dim)


def unsqueeze(x: Tensor, dim: int) -> Tensor:
    return Tensor.unsqueeze(x, dim)


def broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    return Tensor.expand(x, shape)


def narrow(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    return Tensor.narrow(x, dim, start, length)


def split(x: Tensor, size: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Parts of `size`, the last perhaps smaller, or of each size in a list."""
    length = x.meta.shape[wrap_dim(dim, x.ndim)]
    if isinstance(size, Sequence):
        sizes = list(size)
    else:
        require(size > 0, f"split: the size must be positive, not {size}")
        sizes = [min(size, length - start) for start in range(0, max(length, 1), size)]
    require(sum(sizes) == length, f"split: the sizes {sizes} do not add up to {length}")
    starts = itertools.accumulate(sizes, initial=0)
    return tuple(x.narrow(dim, start, n) for start, n in zip(starts, sizes, strict=False))
