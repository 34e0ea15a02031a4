"""Turning a tensor with one meta into a tensor with another, moving the fewest bytes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from phisdk.core.dtype import DataType
from phisdk.core.errors import KernelError, NoKernelError
from phisdk.core.host import borrow, host_number
from phisdk.core.layout import BlockedFormat, DataLayout
from phisdk.core.meta import TensorMeta
from phisdk.core.place import CPU, Place
from phisdk.core.runtime import HOST
from phisdk.core.shapes import Shape, broadcast_strides
from phisdk.core.tensor import Tensor
from phisdk.core.transfer import copy_span, move
from phisdk.dispatch.config import MODE
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.discovery import get_backend, get_runtime
from phisdk.dispatch.kernel import Kernel
from phisdk.dispatch.launcher import kernel_runner
from phisdk.dispatch.op import OPS


@dataclass(eq=False)
class Step:
    """One stage of a transform. `make` binds it lazily, so that explaining compiles nothing.

    The last step of an assignment takes its destination as a second argument.
    """

    kind: str
    source: TensorMeta
    target: TensorMeta
    make: Callable[[], Callable[..., Any]]

    @cached_property
    def run(self) -> Callable[..., Any]:
        return self.make()

    @property
    def nbytes(self) -> int:
        """Bytes moved between places by a transfer, else bytes written."""
        if self.kind == "view":
            return 0
        if self.kind == "transfer":
            return self.source.span * self.source.dtype.itemsize
        return self.target.nbytes

    def __str__(self) -> str:
        return f"{self.kind}: {self.source} -> {self.target} ({self.nbytes:,} bytes)"


Transform = tuple[Step, ...]


def apply(steps: Sequence[Step], value: Any) -> Any:
    for step in steps:
        value = step.run(value)
    return value


def apply_into(steps: Sequence[Step], value: Any, destination: Tensor) -> Tensor:
    steps[-1].run(apply(steps[:-1], value), destination)
    return destination


def bytes_moved(steps: Sequence[Step]) -> int:
    return sum(step.nbytes for step in steps if step.kind == "transfer")


def view(source: TensorMeta, target: TensorMeta) -> Transform:
    if source is target:
        return ()
    return (Step("view", source, target, lambda: lambda x: x.with_meta(target)),)


def broadcast(source: TensorMeta, shape: Shape) -> Transform:
    if source.shape == shape:
        return ()
    return view(source, source.view(shape, broadcast_strides(source.shape, source.strides, shape)))


def from_number(source: TensorMeta, dtype: DataType) -> Transform:
    target = TensorMeta(CPU, dtype, ())
    return (Step("number", source, target, lambda: lambda x: borrow(host_number(x, dtype))),)


def conversion(source: TensorMeta, target: TensorMeta) -> Transform:
    """Steps that give a tensor of the `target` meta, which is dense or has the source's strides."""
    if source.dtype is target.dtype and source.has_strides(target.strides):
        arrived = source.at(target.place)
        return _transfer(source, target.place) + view(arrived, target)
    return _cheapest(source, target, into=False)


def assignment(source: TensorMeta, destination: TensorMeta) -> Transform:
    """Steps that write through the strides of `destination`, and touch nothing between them."""
    if not destination.is_dense:
        if direct := _copy(source, destination, into=True):
            return direct
        staged = destination.like()
        if last := _copy(staged, destination, into=True):
            return conversion(source, staged) + last
        staged = staged.at(CPU)
        merge = Step("transfer", staged, destination, lambda: _merge)
        return (*conversion(source, staged), merge)
    if source.dtype is destination.dtype and source.has_strides(destination.strides):
        return _transfer(source, destination.place, into=True)
    return _cheapest(source, destination, into=True)


def _cheapest(source: TensorMeta, target: TensorMeta, into: bool) -> Transform:
    """Try the cast and re-layout on each device that can do it; keep the least traffic."""
    starts: list[Transform] = [()]
    if source.span > source.numel and (compact := _copy(source, source.like())):
        starts.append(compact)
    routes = []
    for place in dict.fromkeys([source.place, target.place, CPU]):
        arrives = place is target.place
        for start in starts:
            start_meta = start[-1].target if start else source
            if work := _copy(start_meta.at(place), target.at(place), into and arrives):
                finish = () if arrives else _transfer(target.at(place), target.place, into)
                routes.append(start + _transfer(start_meta, place) + work + finish)
    if not routes:
        raise NoKernelError(f"no device can turn {source} into {target}")
    return min(routes, key=lambda route: (bytes_moved(route), len(route)))


def _transfer(source: TensorMeta, place: Place, into: bool = False) -> Transform:
    if into:
        kind = "copy" if source.place is place else "transfer"
        return (Step(kind, source, source.at(place), lambda: lambda x, to: copy_span(to, x)),)
    if source.place is place:
        return ()
    make = partial(partial, move, runtime=get_runtime(place))
    return (Step("transfer", source, source.at(place), make),)


def _copy(source: TensorMeta, target: TensorMeta, into: bool = False) -> Transform:
    """One launch of the device's strided copy kernel; nothing if it has none for this pair."""
    if source.place is not target.place:
        return ()
    op, runtime = OPS["copy"], get_runtime(target.place)
    attrs = {"dtype": target.dtype, "place": target.place, "layout": None, "shape": target.shape}
    inputs, outputs = (source,), (target,)
    ctx = KernelContext(op, runtime, target.dtype, inputs, (range(1),), attrs, outputs, into)
    ctx.result_dtypes = (target.dtype,)
    backend = get_backend(target.place)
    needed = {source.dtype, target.dtype}

    def fits(kernel: Kernel) -> bool:
        takes_all = kernel.layout is DataLayout.ANY and needed <= set(kernel.dtypes)
        return takes_all and not kernel.objection(ctx)

    kernel = next(filter(fits, backend.kernels(op) + backend.kernels(None)), None)
    if kernel is None or not all(map(runtime.device.stores, needed)):
        return ()
    kind = "layout" if source.dtype is target.dtype else "cast"
    return (Step(kind, source, target, lambda: kernel_runner(ctx, kernel, MODE.get().observed)),)


def _merge(values: Tensor, destination: Tensor) -> None:
    with destination.storage.runtime.partial_writes:
        span = move(destination, HOST)
        span.array[...] = values.array
        copy_span(destination, span)


def packed_meta(meta: TensorMeta, format: BlockedFormat) -> TensorMeta:
    try:
        packed = format.pack(np.zeros(meta.shape, meta.dtype.numpy))
        return TensorMeta(meta.place, DataType(packed.dtype), packed.shape)
    except Exception as error:
        doing = f"packing {meta} as {format.name}"
        raise get_runtime(meta.place).failure(doing, error, KernelError)  # noqa: B904


def packing(source: TensorMeta, target: TensorMeta, format: BlockedFormat) -> Transform:
    """Steps that give `target` in a private format, which is made on the host."""
    plain, packed = TensorMeta(CPU, target.dtype, target.shape), packed_meta(target, format)
    runtime = get_runtime(target.place)

    def pack(x: Tensor) -> Tensor:
        return borrow(np.asarray(format.pack(x.array), order="C"))

    def upload(x: Tensor) -> Tensor:
        result = move(x, runtime)
        result.storage.format = format
        return result

    return (
        *conversion(source, plain),
        Step("pack", plain, packed.at(CPU), lambda: pack),
        Step("transfer", packed.at(CPU), packed, lambda: upload),
    )


def unpacking(packed: TensorMeta, logical: TensorMeta, format: BlockedFormat) -> Transform:
    """Steps that bring a tensor in a private format to the host, contiguous."""

    def unpack(x: Tensor) -> Tensor:
        return borrow(np.array(format.unpack(x.array, logical.shape), order="C"))

    plain = TensorMeta(CPU, logical.dtype, logical.shape)
    return (*_transfer(packed, CPU), Step("unpack", packed.at(CPU), plain, lambda: unpack))
