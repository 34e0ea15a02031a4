"""Views, as changes of metadata. Those that move the first element also give the shift."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from numbers import Integral
from typing import TypeVar, cast

from phisdk.core.dtype import DataType
from phisdk.core.errors import DTypeError, InvalidArgumentError, OutOfRangeError
from phisdk.core.meta import TensorMeta
from phisdk.core.shapes import Shape, broadcast_strides, reshaped_strides, wrap_dim

_F = TypeVar("_F", bound=Callable[..., object])


def _cached(function: _F) -> _F:
    return cast(_F, lru_cache(maxsize=4096)(function))


def _with(values: Shape, dim: int, *replacement: int) -> Shape:
    return (*values[:dim], *replacement, *values[dim + 1 :])


@_cached
def strided(meta: TensorMeta, shape: Shape, strides: Shape) -> TensorMeta:
    if len(shape) != len(strides) or min(strides, default=0) < 0:
        raise InvalidArgumentError(f"strides {strides} do not suit shape {shape}")
    return meta.view(shape, strides)


@_cached
def reshape(meta: TensorMeta, shape: Shape) -> TensorMeta | None:
    """None when the strides cannot show `shape` without a copy."""
    known = math.prod(size for size in shape if size != -1)
    full = shape
    if shape.count(-1) == 1 and known > 0:
        full = _with(shape, shape.index(-1), meta.numel // known)
    if math.prod(full) != meta.numel or min(full, default=0) < 0:
        raise InvalidArgumentError(f"shape {shape} is invalid for input of size {meta.numel}")
    if meta.is_contiguous:
        return meta.view(full)
    strides = reshaped_strides(meta.shape, meta.strides, full)
    return None if strides is None else meta.view(full, strides)


@_cached
def permute(meta: TensorMeta, dims: Shape) -> TensorMeta:
    order = [wrap_dim(dim, meta.ndim) for dim in dims]
    if sorted(order) != list(range(meta.ndim)):
        raise InvalidArgumentError(f"{dims} is not a permutation of {meta.ndim} dimensions")
    return meta.view(tuple(meta.shape[d] for d in order), tuple(meta.strides[d] for d in order))


@_cached
def transpose(meta: TensorMeta, first: int, second: int) -> TensorMeta:
    a, b = wrap_dim(first, meta.ndim), wrap_dim(second, meta.ndim)
    return permute(meta, tuple({a: b, b: a}.get(dim, dim) for dim in range(meta.ndim)))


@_cached
def expand(meta: TensorMeta, shape: Shape) -> TensorMeta:
    lead = len(shape) - meta.ndim
    full = tuple(
        meta.shape[dim - lead] if size == -1 and dim >= lead >= 0 else size
        for dim, size in enumerate(shape)
    )
    return meta.view(full, broadcast_strides(meta.shape, meta.strides, full))


@_cached
def unsqueeze(meta: TensorMeta, dim: int) -> TensorMeta:
    dim = wrap_dim(dim, meta.ndim + 1)
    stride = meta.shape[dim] * meta.strides[dim] if dim < meta.ndim else 1
    shape, strides = list(meta.shape), list(meta.strides)
    shape.insert(dim, 1)
    strides.insert(dim, stride)
    return meta.view(tuple(shape), tuple(strides))


@_cached
def squeeze(meta: TensorMeta, dims: Shape) -> TensorMeta:
    chosen = {wrap_dim(dim, meta.ndim) for dim in dims} or range(meta.ndim)
    kept = [dim for dim, size in enumerate(meta.shape) if size != 1 or dim not in chosen]
    return meta.view(tuple(meta.shape[d] for d in kept), tuple(meta.strides[d] for d in kept))


def _axis(meta: TensorMeta, dim: int) -> tuple[int, int, int]:
    if not meta.ndim:
        raise OutOfRangeError("a 0-d tensor has no dimension to index")
    dim = wrap_dim(dim, meta.ndim)
    return dim, meta.shape[dim], meta.strides[dim]


@_cached
def sliced(
    meta: TensorMeta, dim: int, start: int | None, stop: int | None, step: int
) -> tuple[TensorMeta, int]:
    dim, size, stride = _axis(meta, dim)
    if step <= 0:
        raise InvalidArgumentError(f"a slice's step must be positive, not {step}; use flip")
    kept = range(size)[start:stop:step]
    shape, strides = _with(meta.shape, dim, len(kept)), _with(meta.strides, dim, stride * step)
    return meta.view(shape, strides), kept.start * stride


@_cached
def narrow(meta: TensorMeta, dim: int, start: int, length: int) -> tuple[TensorMeta, int]:
    dim, size, _ = _axis(meta, dim)
    first = start + size if start < 0 else start
    if first < 0 or length < 0 or first + length > size:
        raise OutOfRangeError(f"start {start} and length {length} exceed dimension size {size}")
    return sliced(meta, dim, first, first + length, 1)


@_cached
def select(meta: TensorMeta, dim: int, index: int) -> tuple[TensorMeta, int]:
    dim, size, stride = _axis(meta, dim)
    if not -size <= index < size:
        raise OutOfRangeError(f"index {index} is out of bounds for dimension {dim} of size {size}")
    return meta.view(_with(meta.shape, dim), _with(meta.strides, dim)), index % size * stride


@_cached
def unfold(meta: TensorMeta, dim: int, size: int, step: int) -> TensorMeta:
    dim, length, stride = _axis(meta, dim)
    if not 0 <= size <= length or step <= 0:
        raise InvalidArgumentError(f"no windows of {size} with step {step} fit in {length}")
    shape = _with(meta.shape, dim, (length - size) // step + 1)
    return meta.view((*shape, size), (*_with(meta.strides, dim, stride * step), stride))


@_cached
def reinterpret(meta: TensorMeta, dtype: DataType) -> TensorMeta:
    if dtype.itemsize != meta.dtype.itemsize:
        raise InvalidArgumentError(f"cannot view {meta.dtype} as {dtype}: their sizes differ")
    return TensorMeta(meta.place, dtype, meta.shape, meta.strides)


def subscript(meta: TensorMeta, key: object) -> tuple[TensorMeta, int]:
    parts = list(key) if isinstance(key, tuple) else [key]
    untouched = meta.ndim - sum(part is not None and part is not ... for part in parts)
    if untouched < 0:
        raise OutOfRangeError(f"too many indices for a tensor of {meta.ndim} dimensions")
    dim = offset = 0
    for part in parts:
        shift = 0
        if part is ...:
            dim, untouched = dim + untouched, 0
        elif part is None:
            meta, dim = unsqueeze(meta, dim), dim + 1
        elif isinstance(part, slice):
            step = 1 if part.step is None else part.step
            meta, shift = sliced(meta, dim, part.start, part.stop, step)
            dim += 1
        elif isinstance(part, Integral) and not isinstance(part, bool):
            meta, shift = select(meta, dim, int(part))
        else:
            raise DTypeError(f"cannot index with {type(part).__name__}; use ops.index for tensors")
        offset += shift
    return meta, offset
