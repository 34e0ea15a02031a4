"""out = activation(gate) * up: SwiGLU, GeGLU and their kin. Without `up`, a plain activation."""

import math
from typing import Any

import triton
import triton.language as tl

from .activations import activate, require_activation, slope
from .indexing import offset_of
from .launch import Buffer, Call, Machine, Plan, Spec, Varying, cached_plan
from .launch.spec import (
    ceil_div,
    collapse,
    needs_64_bits,
    power_of_two,
    require_floats,
    require_shape,
)


@triton.jit
def _place(sizes: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    tiles = tl.cdiv(width, BLOCK)
    columns = tl.program_id(0) % tiles * BLOCK + tl.arange(0, BLOCK)
    return sizes, tl.program_id(0) // tiles, columns, columns < width


@triton.jit
def _cells(view: tl.tuple, place: tl.tuple) -> tl.tensor:
    return view[0] + offset_of(place[1], place[0], view[1]) + place[2] * view[2]


@triton.jit
def _load(view: tl.tuple, place: tl.tuple) -> tl.tensor:
    return tl.load(_cells(view, place), place[3], other=0.0).to(tl.float32)


@triton.jit
def _store(view: tl.tuple, place: tl.tuple, values: tl.tensor) -> None:
    tl.store(_cells(view, place), values.to(view[0].dtype.element_ty), place[3])


@triton.jit
def gated_forward(
    out: tl.tuple, gate: tl.tuple, up: tl.tuple, sizes: tl.tensor, width: tl.tensor,
    NAME: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    place = _place(sizes, width, BLOCK)
    values = activate(_load(gate, place), NAME)
    if up is not None:
        values *= _load(up, place)
    _store(out, place, values)


@triton.jit
def gated_backward(
    dgate: tl.tuple, dup: tl.tuple, dy: tl.tuple, gate: tl.tuple, up: tl.tuple, sizes: tl.tensor,
    width: tl.tensor, NAME: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    place = _place(sizes, width, BLOCK)
    upstream, opening = _load(dy, place), _load(gate, place)
    gradient = upstream * slope(opening, NAME)
    if up is not None:
        gradient *= _load(up, place)
    if dup is not None:
        _store(dup, place, upstream * activate(opening, NAME))
    _store(dgate, place, gradient)


def _plan(
    machine: Machine, kernel: Any, activation: str, shape: tuple[int, ...], **specs: Spec | None
) -> Plan:
    require_activation(activation)
    require_floats(**specs)
    require_shape(shape, **specs)
    buffers = {name: Buffer.of(spec) for name, spec in specs.items()}
    present = {name: spec for name, spec in specs.items() if spec}
    (*sizes, width), strides = collapse(shape, *(spec.strides for spec in present.values()))
    views: dict[str, Any] = dict.fromkeys(specs)
    for name, own in zip(present, strides, strict=True):
        views[name] = buffers[name], own[:-1] or (0,), own[-1]
    block = power_of_two(width, most=2**17) if machine.wants_large_tiles else 1024
    call = Call(
        kernel, math.prod(sizes) * ceil_div(width, block), **views,
        sizes=tuple(map(Varying, sizes or [1])), width=width, NAME=activation, BLOCK=block,
        wide=needs_64_bits(*present.values()),
    )  # fmt: skip
    return Plan(machine, list(buffers.values()), [call])


@cached_plan
def plan_gated(
    machine: Machine, out: Spec, gate: Spec, up: Spec | None, *, activation: str = "silu"
) -> Plan:
    """`run(out, gate, up)`. The inputs may be the two halves of one projection."""
    return _plan(machine, gated_forward, activation, gate.shape, out=out, gate=gate, up=up)


@cached_plan
def plan_gated_backward(
    machine: Machine,
    dgate: Spec,
    dup: Spec | None,
    dy: Spec,
    gate: Spec,
    up: Spec | None,
    *,
    activation: str = "silu",
) -> Plan:
    """`run(dgate, dup, dy, gate, up)`. A gradient may overwrite its input."""
    specs = {"dgate": dgate, "dup": dup, "dy": dy, "gate": gate, "up": up}
    return _plan(machine, gated_backward, activation, gate.shape, **specs)
