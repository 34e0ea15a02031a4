"""PrepareData: the plan that takes a call's arguments to a kernel, and its results back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from phisdk.core.derived import DERIVED
from phisdk.core.dtype import DataType
from phisdk.core.layout import BlockedFormat, DataLayout
from phisdk.core.meta import TensorMeta
from phisdk.core.place import CPU, Place
from phisdk.core.runtime import Runtime
from phisdk.core.shapes import Shape, strides_in_order
from phisdk.core.tensor import Tensor
from phisdk.dispatch import transforms
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.kernel import ANY, Arg, Kernel
from phisdk.dispatch.launcher import Runner
from phisdk.dispatch.params import Param, Role
from phisdk.dispatch.transforms import Transform, apply, apply_into


class Demand(NamedTuple):
    """What one argument must be. Without `strides`, any will do."""

    place: Place
    dtype: DataType
    shape: Shape
    strides: Shape | None = None
    format: BlockedFormat | None = None
    seen_as: Shape | None = None
    """The contiguous shape under which the kernel sees that memory."""

    def target(self, source: TensorMeta, gapless: bool = False) -> TensorMeta:
        if self.strides is not None:
            return TensorMeta(self.place, self.dtype, self.shape, self.strides)
        moves_gaps = source.place is not self.place and source.span > source.numel
        if gapless or moves_gaps or source.dtype is not self.dtype:
            return source.like(self.place, self.dtype)
        return source.at(self.place)


@dataclass
class Preparation:
    outer: KernelContext
    inner: KernelContext
    """The call as the kernel sees it."""
    inputs: dict[int, Transform]
    kept: dict[int, BlockedFormat | None]
    """Slots whose transformed copy is kept between calls, and its format."""
    write_backs: dict[int, Transform]
    outputs: list[Transform]

    @property
    def steps(self) -> list[transforms.Step]:
        groups = [*self.inputs.values(), *self.write_backs.values(), *self.outputs]
        return [step for group in groups for step in group]

    def transform(self, values: Sequence[Any]) -> list[Any]:
        prepared, done = list(values), {}
        for slot, steps in self.inputs.items():
            value = values[slot]
            if not isinstance(value, Tensor):
                prepared[slot] = apply(steps, value)
                continue
            key = (id(value.storage), value.offset, id(steps))
            if key not in done:
                if slot in self.kept:
                    how = (steps[-1].target, self.kept[slot])
                    done[key] = DERIVED.get(value, how, partial(apply, steps))
                else:
                    done[key] = apply(steps, value)
            prepared[slot] = done[key]
        return prepared

    def around(self, run: Runner) -> Runner:
        """`run`, which suits the inner call, as a runner for the outer one."""
        if not self.steps:
            return run
        count, outer = len(self.outer.inputs), self.outer
        passed = None if self.inner.has_out else count

        def prepared_run(*values: Any) -> Any:
            prepared = self.transform(values[:passed])
            result = run(*prepared)
            for slot, steps in self.write_backs.items():
                apply_into(steps, prepared[slot], values[slot])
            if not outer.outputs:
                return values[outer.mutated[0]]
            if self.inner.has_out:
                return result
            results = result if type(result) is tuple else (result,)
            if outer.has_out:
                final = tuple(map(apply_into, self.outputs, results, values[count:]))
            else:
                final = tuple(map(apply, self.outputs, results))
            return final if type(result) is tuple else final[0]

        return prepared_run


def prepare_for_kernel(ctx: KernelContext, kernel: Kernel, dtype: DataType) -> Preparation:
    """`dtype` is the kernel's: the call's own, or a wider one."""
    inputs = {}
    for slot, param, meta in ctx.slots():
        stays_number = meta.is_number and (param.role is Role.SCALAR or kernel.op is None)
        if not stays_number and param.name not in ctx.op.metadata_only:
            shape = ctx.outputs[0].shape if ctx.op.pointwise and kernel.op else meta.shape
            wanted = _input_dtype(ctx, kernel, param, meta, dtype)
            inputs[slot] = _demand(ctx, kernel, param.name, meta, wanted, shape)
    outputs = [
        _demand(ctx, kernel, "out", meta, dtype if result is ctx.dtype else result, meta.shape)
        for meta, result in zip(ctx.outputs, ctx.result_dtypes, strict=True)
    ]
    if kernel.op and ctx.op.rows and kernel.layout is not DataLayout.ANY:
        _as_rows(ctx, ctx.op.rows(ctx), inputs, outputs)
    return _prepare(ctx, ctx.runtime, dtype, inputs, outputs)


def prepare_for_place(ctx: KernelContext, runtime: Runtime) -> Preparation:
    """Everything on one device and otherwise as it is: for a decomposition, or the CPU."""
    place = runtime.place
    inputs = {slot: Demand(place, meta.dtype, meta.shape) for slot, meta in ctx.tensors.items()}
    pairs = zip(ctx.outputs, ctx.result_dtypes, strict=True)
    outputs = [Demand(place, dtype, meta.shape) for meta, dtype in pairs]
    return _prepare(ctx, runtime, ctx.dtype, inputs, outputs)


def _input_dtype(
    ctx: KernelContext, kernel: Kernel, param: Param, meta: TensorMeta, dtype: DataType
) -> DataType:
    if kernel.op is None:
        return meta.dtype
    if param.name in ctx.op.fixed:
        return ctx.op.fixed[param.name] or (dtype if meta.is_number else meta.dtype)
    return dtype


def _demand(
    ctx: KernelContext, kernel: Kernel, name: str, meta: TensorMeta, dtype: DataType, shape: Shape
) -> Demand:
    arg: Arg = kernel.definition(ctx, name)
    place = ctx.place
    if arg.backend is ANY:
        place = meta.place
    elif arg.backend and arg.backend != place.backend:
        place = Place(arg.backend)
    if arg.dtype is not None:
        dtype = meta.dtype if arg.dtype is ANY else DataType(arg.dtype)
    layout = DataLayout.ANY if arg.layout is ANY else DataLayout(arg.layout or kernel.layout)
    strides = None if layout is DataLayout.ANY else layout.strides(shape)
    return Demand(place, dtype, shape, strides, arg.format)


def _as_rows(
    ctx: KernelContext, axes: Shape, inputs: dict[int, Demand], outs: list[Demand]
) -> None:
    """Put the working axes last, and merge: full tensors are (rows, n), others are flat."""
    shape = inputs[0].shape
    others = [dim for dim in range(len(shape)) if dim not in axes]
    axes = tuple(dim for dim in axes if shape)
    rows, length = (math.prod(shape[dim] for dim in dims) for dims in (others, axes))
    strides = strides_in_order(shape, [*others, *axes])

    def merged(demand: Demand, full: bool) -> Demand:
        if full:
            return demand._replace(strides=strides, seen_as=(rows, length))
        return demand._replace(seen_as=(math.prod(demand.shape),))

    for slot, param, _ in ctx.slots():
        if slot in inputs:
            inputs[slot] = merged(inputs[slot], param.name not in ctx.op.flat)
    outs[:] = [merged(demand, f"out{i}" not in ctx.op.flat) for i, demand in enumerate(outs)]


def _prepare(
    ctx: KernelContext,
    runtime: Runtime,
    dtype: DataType,
    inputs: dict[int, Demand],
    outputs: list[Demand],
) -> Preparation:
    seen, forward, backward = list(ctx.inputs), {}, {}
    shared: dict[Any, Transform] = {}
    for slot, demand in inputs.items():
        meta = ctx.inputs[slot]
        if (meta, demand) not in shared:
            shared[meta, demand] = inbound(meta, demand)
        if steps := shared[meta, demand]:
            forward[slot], seen[slot] = steps, steps[-1].target
            if slot in ctx.mutated and any(step.nbytes for step in steps):
                backward[slot] = _outbound(meta, demand, True, seen[slot])[1]

    direct = ctx.has_out and all(map(_suits, ctx.outputs, outputs))
    pairs = [] if direct else zip(ctx.outputs, outputs, strict=True)
    fresh = [_outbound(meta, demand, ctx.has_out) for meta, demand in pairs]
    attrs = ctx.attrs | ({"place": runtime.place} if "place" in ctx.attrs else {})
    made = ctx.outputs if direct else tuple(meta for meta, _ in fresh)
    inner = ctx
    if (tuple(seen), made, direct, dtype) != (ctx.inputs, ctx.outputs, ctx.has_out, ctx.dtype):
        dtypes = tuple(meta.dtype for meta in made)
        inner = KernelContext(
            ctx.op, runtime, dtype, tuple(seen), ctx.ranges, attrs, made, direct, dtypes
        )
    kept = {
        slot: inputs[slot].format
        for slot, param, meta in ctx.slots()
        if param.name in ctx.op.weights
        and slot not in ctx.mutated
        and CPU not in (meta.place, runtime.place)
        and any(step.nbytes for step in forward.get(slot, ()))
    }
    return Preparation(ctx, inner, forward, kept, backward, [steps for _, steps in fresh])


def _suits(meta: TensorMeta, demand: Demand) -> bool:
    """Whether a kernel can write straight into a supplied output."""
    same = meta.place is demand.place and meta.dtype is demand.dtype
    plain = not demand.format and not demand.seen_as
    return same and plain and (demand.strides is None or meta.has_strides(demand.strides))


def inbound(meta: TensorMeta, demand: Demand) -> Transform:
    steps: Transform = ()

    def current() -> TensorMeta:
        return steps[-1].target if steps else meta

    if meta.is_number:
        steps += transforms.from_number(meta, demand.dtype)
    if demand.strides is None and not demand.format:
        steps += transforms.conversion(current(), demand.target(current()))
        return steps + transforms.broadcast(current(), demand.shape)
    steps += transforms.broadcast(current(), demand.shape)
    target = demand.target(current())
    if demand.format:
        return steps + transforms.packing(current(), target, demand.format)
    if current().has_strides(target.strides) and current().dtype is target.dtype:
        target = current().at(target.place)
    steps += transforms.conversion(current(), target)
    return steps + (transforms.view(target, target.view(demand.seen_as)) if demand.seen_as else ())


def _outbound(
    meta: TensorMeta, demand: Demand, into: bool, mutated: TensorMeta | None = None
) -> tuple[TensorMeta, Transform]:
    """What the kernel writes, and the steps from there to `meta`."""
    logical = demand.target(meta, gapless=True)
    made = mutated or logical
    steps: Transform = ()
    if demand.format:
        made = transforms.packed_meta(logical, demand.format)
        steps = transforms.unpacking(made, logical, demand.format)
    elif demand.seen_as:
        made = logical.view(demand.seen_as)
        steps = transforms.view(made, logical)
    last = transforms.assignment if into else transforms.conversion
    return made, steps + last(steps[-1].target if steps else made, meta)
