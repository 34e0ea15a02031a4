"""Making tensors, and copying them between dtypes, layouts and places."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from phisdk.core.dtype import DEFAULTS, DataType
from phisdk.core.errors import DTypeError, InvalidArgumentError
from phisdk.core.host import borrow, can_share
from phisdk.core.layout import DataLayout
from phisdk.core.place import CPU, Place
from phisdk.core.shapes import broadcast_strides, check_shape
from phisdk.core.storage import Storage
from phisdk.core.tensor import Tensor
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.discovery import get_backend, get_runtime
from phisdk.dispatch.entry import op
from phisdk.dispatch.op import Result
from phisdk.dispatch.params import Input, Ints, Operand, Scalar, Value, number
from phisdk.dispatch.samples import TESTED, Data, Sample
from phisdk.ops import scalar as s
from phisdk.ops._declare import formula_op, require
from phisdk.ops._overflow import fitting


@formula_op(
    lambda ctx, x: x,
    decomposition=None,
    primitive=True,
    pointwise=True,
    computes=False,
    fixed={"x": None},
    resolved=("dtype", "place", "layout", "shape"),
    samples=[
        Sample((3, 67)),
        Sample((2, 3, 4, 5), layout="NHWC"),
        Sample((3, 1), shape=(2, 3, 5)),
        Sample(Data((9,), 0, 100), DataType.float32),
        Sample(Data((9,), 0, 100, DataType.float32), TESTED),
        Sample(3, TESTED, shape=(5,)),
    ],
)
def copy(
    x: Operand,
    dtype: DataType | None = None,
    place: Place | None = None,
    layout: DataLayout | None = None,
    shape: Ints | None = None,
) -> Result:
    """A new tensor with the values of `x`: cast, moved, laid out afresh or broadcast."""
    shape = x.shape if shape is None else shape
    broadcast_strides(x.shape, x.strides, shape)
    keeps_order = shape == x.shape and layout in (None, DataLayout.ANY)
    strides = x.like().strides if keeps_order else (layout or DataLayout.NCHW).strides(shape)
    return Result(shape, dtype or _dtype_of(x), strides)


def _dtype_of(x: Operand) -> DataType:
    return DEFAULTS[x.dtype.kind] if x.is_number else x.dtype


def copy_(target: Tensor, source: Value) -> Tensor:
    """Write `source` into `target`, broadcasting, casting and moving it as needed."""
    meta = getattr(target, "meta", None)
    if meta is None:
        raise DTypeError(f"copy_: the target must be a tensor, not {type(target).__name__}")
    return copy(source, meta.dtype, None, None, meta.shape, out=target)


def clone(x: Tensor) -> Tensor:
    return copy(x)


def fill_(x: Tensor, value: Value) -> Tensor:
    return copy_(x, fitting(value, x.dtype))


def zero_(x: Tensor) -> Tensor:
    return copy_(x, 0)


@op(initializes=False, computes=False, samples=[Sample((2, 3), TESTED)])
def empty(
    shape: Ints,
    dtype: DataType = DataType.float32,
    place: Place | None = None,
    layout: DataLayout = DataLayout.NCHW,
) -> Result:
    """A tensor whose values are whatever its memory held."""
    return Result(shape, dtype, layout.strides(shape))


@op(initializes=False, computes=False, metadata_only=("x",), samples=[Sample((2, 3))])
def empty_like(x: Input, dtype: DataType | None = None, place: Place | None = None) -> Result:
    """`empty`, with the shape and order of `x`, whose data is never read or moved."""
    return Result(x.shape, dtype or x.dtype, x.like().strides)


@formula_op(
    lambda ctx, value: value,
    computes=False,
    number_checks={"value": fitting},
    resolved=("shape", "dtype", "place"),
    samples=[Sample((3, 67), 3, TESTED), Sample((), True, TESTED)],
)
def full(
    shape: Ints, value: Scalar, dtype: DataType | None = None, place: Place | None = None
) -> Result:
    """A tensor filled with one number."""
    return Result(shape, dtype or _dtype_of(value))


@full.op.decomposed
def _full(ctx: KernelContext, value: Scalar) -> Tensor:
    return copy(value, ctx.dtype, ctx.place, None, ctx.outputs[0].shape)


def zeros(shape: Any, dtype: Any = DataType.float32, place: Any = None) -> Tensor:
    return full(shape, 0, dtype, place)


def ones(shape: Any, dtype: Any = DataType.float32, place: Any = None) -> Tensor:
    return full(shape, 1, dtype, place)


def full_like(x: Tensor, value: Any, dtype: Any = None, place: Any = None) -> Tensor:
    return fill_(empty_like(x, dtype, place), value)


def zeros_like(x: Tensor, dtype: Any = None, place: Any = None) -> Tensor:
    return full_like(x, 0, dtype, place)


def ones_like(x: Tensor, dtype: Any = None, place: Any = None) -> Tensor:
    return full_like(x, 1, dtype, place)


@formula_op(
    lambda ctx: s.index((0,)),
    decomposition=None,
    primitive=True,
    computes=False,
    resolved=("length", "place"),
    samples=[Sample(1), Sample(300)],
)
def iota(length: int, place: Place | None = None) -> Result:
    """0, 1, ... `length` - 1, as int64."""
    return Result((length,), DataType.int64)


def _progression(ctx: KernelContext, start: s.Expr, step: s.Expr) -> s.Expr:
    # A fractional step accumulates error in float32, so widen it where the device can.
    wide = start.dtype if start.dtype.kind >= step.dtype.kind else step.dtype
    if wide not in get_backend(ctx.place).stores(ctx.runtime):
        wide = DataType.float32
    return start.to(wide) + s.index((0,)).to(wide) * step.to(wide)


@formula_op(
    _progression,
    computes=False,
    resolved=("length", "dtype", "place"),
    samples=[Sample(40, 2, 3, TESTED)],
)
def progression(
    length: int, start: Scalar, step: Scalar, dtype: DataType, place: Place | None = None
) -> Result:
    """`start`, `start + step`, ... with `length` elements."""
    return Result((length,), dtype)


def arange(
    start: float, end: float | None = None, step: float = 1, dtype: Any = None, place: Any = None
) -> Tensor:
    bounds: list[Any] = [0, start, step] if end is None else [start, end, step]
    require(all(isinstance(b, (int, float, np.number)) for b in bounds), "arange takes numbers")
    first, last, stride = bounds = [number(bound) for bound in bounds]
    require(all(map(math.isfinite, bounds)), f"arange: the range {first} to {last} is not finite")
    require(stride and (last - first) * stride >= 0, f"arange: step {step} never reaches {last}")
    exact = all(isinstance(bound, int) for bound in bounds)
    length = -((first - last) // stride) if exact else math.ceil((last - first) / stride)
    dtype = dtype or (DataType.int64 if exact else DataType.float32)
    return progression(length, first + 0, stride + 0, dtype, place)


def assign_value(shape: Any, dtype: Any, values: Any, place: Any = None) -> Tensor:
    """A tensor of `shape` holding exactly `values`, in row-major order."""
    made = empty(shape, dtype, place)
    host = _host_array(values, made.dtype)
    if host.size != made.numel:
        raise InvalidArgumentError(
            f"assign_value: shape {list(made.shape)} needs {made.numel} values, not {host.size}"
        )
    return copy_(made, borrow(host.reshape(made.shape)))


def tensor(data: Any, place: Any = None, dtype: Any = None) -> Tensor:
    """A copy of an array, a tensor, a number or nested lists of numbers."""
    if not isinstance(data, Tensor):
        data = borrow(_host_array(data, dtype and DataType(dtype)))
    return copy(data, dtype, place)


def _host_array(data: Any, dtype: DataType | None) -> Any:
    if isinstance(data, (np.ndarray, np.generic)):
        # Only a cast can bring in the unsigned dtypes that no tensor has.
        is_foreign = data.dtype.kind == "u" and data.itemsize > 1
        return np.asarray(data, dtype.numpy if dtype and is_foreign else None)
    try:
        array = np.asarray(data)
        if array.dtype.kind in "OUS":
            raise ValueError("they are not all numbers that fit in 64 bits")
        check_shape(array.shape)
        if dtype and dtype.is_integer:
            # Straight from the Python values: by way of float64, large integers would round.
            return np.array(data, dtype.numpy)
    except (ValueError, OverflowError, TypeError) as error:
        raise InvalidArgumentError(f"cannot make a tensor of these values: {error}") from None
    if dtype or hasattr(data, "__array__"):
        return array
    return array.astype(DEFAULTS[DataType(array.dtype).kind].numpy)


def from_numpy(array: Any) -> Tensor:
    """A tensor on `cpu` that shares the array's memory, or a copy where it cannot."""
    if not isinstance(array, np.ndarray):
        raise DTypeError(f"from_numpy takes a NumPy array, not {type(array).__name__}")
    return borrow(array if array.flags.writeable and can_share(array) else np.array(array))


def from_dlpack(array: Any, place: Any = None) -> Tensor:
    """A tensor that shares the memory of a DLPack array. Name the `place` of a device's array."""
    if not hasattr(array, "__dlpack__"):
        raise DTypeError(f"from_dlpack takes an array with __dlpack__, not {type(array).__name__}")
    runtime = get_runtime(place or CPU)
    if runtime.place is CPU:
        try:
            return from_numpy(np.from_dlpack(array))
        except (BufferError, RuntimeError) as error:
            raise InvalidArgumentError(f"this array cannot be shared with cpu: {error}") from error
    adopted = runtime.arrays and runtime.arrays.adopt(array)
    if not adopted:
        raise InvalidArgumentError(f"{runtime.place} cannot share this array's memory")
    handle, nbytes, meta = adopted
    return Tensor(meta, Storage(runtime, handle, nbytes, shared=True))
