"""A backend with no compiler: a kernel for each primitive, and every other op decomposes.

NumPy stands for the vendor's library of fixed kernels.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import erf

from phisdk.plugin import (
    Backend,
    Bytes,
    DataLayout,
    Device,
    KernelContext,
    Tensor,
    errors,
    hookimpl,
    host_view,
    ops,
)


class Chip(Device):
    def alloc(self, nbytes: int) -> Bytes:
        return np.empty(nbytes, np.uint8)

    def free(self, handle: Bytes) -> None:
        """NumPy frees an array with its last reference."""

    def write(self, handle: Bytes, offset: int, host: Bytes) -> None:
        handle[offset : offset + len(host)] = host

    def read(self, handle: Bytes, offset: int, host: Bytes) -> None:
        host[:] = handle[offset : offset + len(host)]


backend = Backend("primitives_only", Chip, api=1)


@hookimpl
def phisdk_backends() -> list[Backend]:
    return [backend]


def view(x: Tensor) -> Any:
    return host_view(x.handle, x.meta, x.offset)


def load(x: Tensor) -> Any:
    """The values to compute with: float32 for the narrower floats."""
    return view(x).astype(x.dtype.compute.numpy, copy=False)


def trunc_divide(x: Any, y: Any) -> Any:
    return np.trunc(x / y) if x.dtype.kind == "f" else (x - fmod(x, y)) // y


def fmod(x: Any, y: Any) -> Any:
    if x.dtype.kind != "f" and not y.all():
        raise errors.DivisionByZeroError("integer division by zero")
    return np.fmod(x, y)


def power(x: Any, y: Any) -> Any:
    if x.dtype.kind == "f":
        return x**y
    return np.where(y >= 0, x ** abs(y), np.where(abs(x) == 1, x ** (y & 1), 0))


ELEMENTWISE: dict[Any, Callable[..., Any]] = {
    ops.add: np.add, ops.mul: np.multiply, ops.div: np.divide, ops.pow: power,
    ops.trunc_divide: trunc_divide, ops.fmod: fmod, ops.maximum: np.maximum, ops.floor: np.floor,
    ops.bitwise_and: np.bitwise_and, ops.bitwise_xor: np.bitwise_xor,
    ops.bitwise_right_shift: np.right_shift, ops.lt: np.less, ops.eq: np.equal,
    ops.exp: np.exp, ops.log: np.log, ops.sqrt: np.sqrt, ops.sin: np.sin, ops.cos: np.cos,
    ops.tanh: np.tanh, ops.erf: erf, ops.where: np.where, ops.copy: np.asarray,
}  # fmt: skip


def register_elementwise(op: Any, function: Callable[..., Any]) -> None:
    # `DataLayout.ANY` takes strides as they come, which spares a copy of each broadcast input.
    @backend.kernel(op, layout=DataLayout.ANY, supports=has_no_alpha, name=op.__name__)
    @np.errstate(all="ignore")
    def kernel(ctx: KernelContext, out: Tensor, *inputs: Tensor | None) -> None:
        view(out)[...] = function(*(load(x) for x in inputs if x is not None))


def has_no_alpha(ctx: KernelContext) -> bool:
    return ctx.op is not ops.add.op or ctx.is_default("alpha")


for op, function in ELEMENTWISE.items():
    register_elementwise(op, function)


@backend.kernel(ops.iota)
def iota(ctx: KernelContext, out: Tensor) -> None:
    view(out)[...] = np.arange(out.numel)


# A kernel that works along some axes sees them as the second of two dimensions.


@backend.kernel(ops.sum)
@np.errstate(all="ignore")
def sum_rows(ctx: KernelContext, out: Tensor, x: Tensor) -> None:
    view(out)[...] = load(x).sum(1)


@backend.kernel(ops.amax)
def max_rows(ctx: KernelContext, out: Tensor, x: Tensor) -> None:
    view(out)[...] = load(x).max(1)


@backend.kernel(ops.cumsum)
@np.errstate(all="ignore")
def scan_rows(ctx: KernelContext, out: Tensor, x: Tensor) -> None:
    view(out)[...] = load(x).cumsum(1)


@backend.kernel(ops.argsort)
def sort_rows(ctx: KernelContext, out: Tensor, x: Tensor, *, descending: bool) -> None:
    if descending:  # Sort the reversed row, so that equal values end up in their first order.
        view(out)[:, ::-1] = x.shape[1] - 1 - load(x)[:, ::-1].argsort(kind="stable")
    else:
        view(out)[...] = load(x).argsort(kind="stable")


@backend.kernel(ops.matmul, layout=DataLayout.ANY)
@np.errstate(all="ignore")
def matmul(ctx: KernelContext, out: Tensor, a: Tensor, b: Tensor) -> None:
    view(out)[...] = load(a) @ load(b)


def positions(x: Tensor, dim: int, index: Tensor) -> tuple[Any, ...]:
    chosen = view(index)
    if chosen.min() < 0 or chosen.max() >= x.shape[dim]:
        raise errors.OutOfRangeError(f"an index is out of bounds for size {x.shape[dim]}")
    grid = np.indices(index.shape, sparse=True)
    return (*grid[:dim], chosen, *grid[dim + 1 :])


@backend.kernel(ops.gather, layout=DataLayout.ANY)
def gather(ctx: KernelContext, out: Tensor, x: Tensor, index: Tensor, *, dim: int) -> None:
    view(out)[...] = view(x)[positions(x, dim, index)]


@backend.kernel(ops.scatter_, layout=DataLayout.ANY)
def scatter(
    ctx: KernelContext, x: Tensor, index: Tensor, source: Tensor, *, dim: int, accumulate: bool
) -> None:
    if accumulate:
        np.add.at(view(x), positions(x, dim, index), view(source))
    else:
        view(x)[positions(x, dim, index)] = view(source)
