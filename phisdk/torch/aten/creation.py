"""Factories, copies and fills."""

from __future__ import annotations

import math
from typing import Any

from phisdk import ops
from phisdk.core.dtype import DataType
from phisdk.core.host import host_number
from phisdk.core.layout import DataLayout
from phisdk.core.meta import NUMBERS
from phisdk.core.place import CPU, Place
from phisdk.core.tensor import Tensor
from phisdk.ops import scalar as s
from phisdk.ops._declare import require
from phisdk.ops._overflow import fitting_arithmetic
from phisdk.ops.scalar import Expr
from phisdk.torch.aten._arguments import (
    Sizes,
    data_type,
    default_dtype,
    empty_strided,
    named_layout,
)
from phisdk.torch.aten._table import decline_unless, lowers


def factory_options(default: DataType, place: Place = CPU, /, **given: Any) -> tuple[Any, Place]:
    """The dtype and place among a factory's keyword arguments."""
    decline_unless(str(given.get("layout")) in ("None", "torch.strided"), "the layout is sparse")
    return data_type(given.get("dtype")) or default, given.get("device") or place


@lowers("empty.memory_format")
def empty(shape: Sizes, *, memory_format: Any = None, **options: Any) -> Tensor:
    layout = named_layout(memory_format, len(shape)) or DataLayout.NCHW
    return ops.empty(shape, *factory_options(default_dtype(), **options), layout)


@lowers("empty_strided")
def strided(shape: Sizes, strides: Sizes, **options: Any) -> Tensor:
    return empty_strided(shape, strides, *factory_options(default_dtype(), **options))


@lowers("empty_like")
def empty_like(x: Tensor, *, memory_format: Any = None, **options: Any) -> Tensor:
    layout, chosen = (
        named_layout(memory_format, x.ndim),
        factory_options(x.dtype, x.place, **options),
    )
    return ops.empty(x.shape, *chosen, layout) if layout else ops.empty_like(x, *chosen)


@lowers("new_empty")
def new_empty(x: Tensor, shape: Sizes, **options: Any) -> Tensor:
    return ops.empty(shape, *factory_options(x.dtype, x.place, **options))


@lowers("new_empty_strided")
def new_empty_strided(x: Tensor, shape: Sizes, strides: Sizes, **options: Any) -> Tensor:
    return empty_strided(shape, strides, *factory_options(x.dtype, x.place, **options))


def _storable(value: Any, dtype: DataType, shape: Sizes) -> Any:
    """PyTorch lets a number overflow a narrow float only where it fills a single element."""
    if dtype.compute is dtype or math.prod(shape) != 1 or type(value) not in (int, float):
        return value
    return float(host_number(value, dtype))


def _full(shape: Sizes, value: Any, dtype: DataType, place: Place) -> Tensor:
    return ops.full(shape, _storable(value, dtype, shape), dtype, place)


@lowers("full")
def full(shape: Sizes, value: Any, **options: Any) -> Tensor:
    natural = default_dtype(NUMBERS[type(value)].dtype.kind)
    return _full(shape, value, *factory_options(natural, **options))


@lowers("new_full")
def new_full(x: Tensor, shape: Sizes, value: Any, **options: Any) -> Tensor:
    return _full(shape, value, *factory_options(x.dtype, x.place, **options))


@lowers("full_like")
def full_like(x: Tensor, value: Any, **options: Any) -> Tensor:
    if x.is_contiguous and not named_layout(options.get("memory_format"), x.ndim):
        return new_full(x, x.shape, value, **options)
    return fill_(empty_like(x, **options), value)


@lowers("scalar_tensor")
def scalar_tensor(value: Any, **options: Any) -> Tensor:
    return _full((), value, *factory_options(default_dtype(), **options))


lowers("zeros _efficientzerotensor")(lambda shape, **options: full(shape, 0.0, **options))
lowers("ones")(lambda shape, **options: full(shape, 1.0, **options))
lowers("zeros_like zero")(lambda x, **options: full_like(x, 0, **options))
lowers("ones_like")(lambda x, **options: full_like(x, 1, **options))
lowers("new_zeros")(lambda x, shape, **options: new_full(x, shape, 0, **options))
lowers("new_ones")(lambda x, shape, **options: new_full(x, shape, 1, **options))
lowers("zero_")(ops.zero_)


@lowers("fill_.Scalar fill_.Tensor")
def fill_(x: Tensor, value: Any) -> Tensor:
    require(not getattr(value, "ndim", 0), "fill_ only supports a 0-dimensional value tensor")
    # Unlike other writes, a fill may go through an expanded view.
    once = x[tuple(slice(None if step else 1) for step in x.strides)] if 0 in x.strides else x
    ops.fill_(once, _storable(value, x.dtype, x.shape))
    return x


@lowers("fill.Scalar fill.Tensor")
def fill(x: Tensor, value: Any) -> Tensor:
    return fill_(ops.empty_like(x), value)


@lowers("arange.start_step arange.start")
def arange(start: Any, end: Any, step: Any = 1, **options: Any) -> Tensor:
    exact = all(isinstance(bound, int) for bound in (start, end, step))
    dtype, place = factory_options(DataType.int64 if exact else default_dtype(), **options)
    if not dtype.is_float:
        whole = all(
            not isinstance(bound, complex) and bound % 1 == 0 for bound in (start, end, step)
        )
        decline_unless(whole and dtype.is_integer, "the dtype cannot hold the steps")
        start, end, step = int(start), int(end), int(step)
    return ops.arange(start, end, step, dtype, place)


lowers("arange")(lambda end, **options: arange(0, end, **options))


def _from_nearer_end(position: Expr, start: Expr, end: Expr, step: Expr, count: Expr) -> Expr:
    ahead, behind = start + step * position, end - step * (count - 1 - position)
    return s.where(position < s.floor(s.maximum(count * 0.5, 1)), ahead, behind)


@lowers("linspace")
def linspace(start: Any, end: Any, steps: int, **options: Any) -> Tensor:
    dtype, place = factory_options(default_dtype(), **options)
    is_real = not isinstance(start, complex) and not isinstance(end, complex)
    decline_unless(dtype.is_float and is_real, "the result is not floating point")
    require(steps >= 0, "number of steps must be non-negative")
    start, end = (fitting_arithmetic(bound, dtype) for bound in (start, end))
    positions = ops.arange(steps, dtype=dtype.compute, place=place)
    step = (end - start) / max(steps - 1, 1)
    return ops.fused(_from_nearer_end, positions, start, end, step, float(steps)).astype(dtype)


@lowers("eye eye.m")
def eye(rows: int, columns: int | None = None, **options: Any) -> Tensor:
    dtype, place = factory_options(default_dtype(), **options)
    down, across = (ops.iota(n, place) for n in (rows, rows if columns is None else columns))
    return ops.eq(down[:, None], across).astype(dtype)


@lowers("_to_copy clone lift_fresh_copy")
def to_copy(x: Tensor, *, memory_format: Any = None, **options: Any) -> Tensor:
    dtype, place = factory_options(x.dtype, x.place, **options)
    return ops.copy(x, dtype, place, memory_format and named_layout(memory_format, x.ndim))


@lowers("copy_")
def copy_(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    return ops.copy_(target, source)


@lowers("copy")
def copy(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    return ops.copy_(ops.empty_like(target), source)


lowers("_local_scalar_dense", reads_data=True)(Tensor.item)


@lowers("equal", reads_data=True)
def equal(x: Tensor, y: Tensor) -> bool:
    return x.shape == y.shape and bool(ops.all(ops.eq(x, y)))


@lowers("_assert_async _assert_async.msg")
def assert_async(x: Tensor, message: str = "") -> None:
    require(x.numel == 1, f"Boolean value of a tensor with {x.numel} values is ambiguous")
    message = message or "Expected Tensor with single nonzero value, but got zero"
    ops.assert_all(x.astype(DataType.bool), message)
