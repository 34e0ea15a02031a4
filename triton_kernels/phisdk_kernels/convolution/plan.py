"""From shapes and strides to the calls of a convolution, or of its weight's gradient."""

import math
from typing import Any

import torch

from ..epilogue import Ending, Epilogue
from ..launch import Buffer, Call, Machine, Plan, Scratch, Spec, Varying, cached_plan
from ..launch.choice import choose
from ..launch.spec import (
    allows_wide_loads,
    ceil_div,
    collapse,
    needs_64_bits,
    require_dtype,
    require_floats,
    require_shape,
)
from ..matmul.plan import sum_splits
from ..matmul.rules import MOST_SPLITS, Tiling
from . import kernels
from .rules import ConvolutionProblem, Window

_PLAIN = Window()


@cached_plan
def plan_conv2d(
    machine: Machine,
    out: Spec,
    x: Spec,
    weight: Spec,
    bias: Spec | None = None,
    *,
    window: Window = _PLAIN,
    transposed: bool = False,
    activation: str | None = None,
    epilogue: Epilogue | None = None,
    tf32: bool = False,
    settings: Tiling | None = None,
) -> Plan:
    """`run(out, x, weight, bias, *operands)` writes `epilogue(activation(conv2d(...) + bias))`.

    Shapes are torch's, and any strides will do; channels-last ones are the fast path. `transposed`
    gives conv_transpose2d, which is also the gradient of an input: the size of `out` stands for
    the output padding.
    """
    _validate(*((x, out) if transposed else (out, x)), weight, window)
    require_dtype(x.dtype, weight=weight)
    require_shape(out.shape[1:2], bias=bias)
    channels, filters = x.shape[1] // window.groups, out.shape[1] // window.groups
    group_stride = weight.shape[0] // window.groups * weight.strides[0]
    aligned = _channels_adjoin(x, channels) and _channels_adjoin(weight, weight.shape[1])
    problem = ConvolutionProblem(
        x.shape[0], x.shape[2:], out.shape[2:], channels, filters, weight.shape[2:], window,
        x.dtype, transposed, aligned, tf32 and x.dtype == torch.float32,
    )  # fmt: skip
    choice = choose(machine, problem, settings)
    tiling = choice.settings
    per_channel = bias and Spec((*bias.shape, 1, 1), (*bias.strides, 0, 0), bias.dtype)
    ending = Ending(out, per_channel, activation, epilogue)
    wide = needs_64_bits(x, weight, *ending.specs.values())
    _as_matrices(ending, 1 if problem.depthwise else window.groups)
    *batch, m, n = ending.specs[ending.out].shape

    own: dict[str, Any] = {}
    kernel = kernels.conv2d_depthwise
    if not problem.depthwise:
        kernel = kernels.conv2d_tiled
        weight = weight.permute(1, 0, 2, 3) if transposed else weight
        own = {
            "group_stride": group_stride,
            "runs": math.prod(batch[1:]),
            "channels": channels,
            "PRECISION": "tf32" if problem.tf32 else "ieee",
            "EVEN": channels % tiling.k == 0,
            "BLOCK_K": tiling.k,
        }
    image, taps = _view(x), _view(weight)
    down, across = _axes(problem)
    call = Call(
        kernel, math.prod(batch) * ceil_div(m, tiling.m) * ceil_div(n, tiling.n), image, taps,
        down=down, across=across, TRANSPOSED=transposed, BLOCK_M=tiling.m, BLOCK_N=tiling.n,
        num_warps=tiling.warps, num_stages=tiling.stages, wide=wide,
        **own, **ending.arguments(Varying(m)),
    )  # fmt: skip
    parameters = ending.out, image[0], taps[0], ending.bias, *ending.operands
    return Plan(machine, parameters, [call], choice=choice)


@cached_plan
def plan_conv2d_weight_gradient(
    machine: Machine,
    dweight: Spec,
    dy: Spec,
    x: Spec,
    *,
    window: Window = _PLAIN,
    tf32: bool = False,
) -> Plan:
    """`run(dweight, dy, x)`. For a transposed convolution, swap `dy` and `x`."""
    _validate(dy, x, dweight, window)
    require_dtype(x.dtype, dy=dy)
    m, n, taps = dweight.shape[0] // window.groups, dweight.shape[1], dweight.shape[2:]
    aligned = _channels_adjoin(x, n) and _channels_adjoin(dy, m)
    problem = ConvolutionProblem(
        x.shape[0], x.shape[2:], dy.shape[2:], n, m, taps, window, x.dtype, aligned=aligned
    )
    tiling, count = problem.gradient_tiling(machine), problem.pixels
    row, column, *tap_strides = dweight.strides
    matrices = Spec(
        (window.groups, *taps, m, n), (m * row, *tap_strides, row, column), dweight.dtype
    )
    ending = Ending(matrices, None, None, None)
    batch = math.prod(matrices.shape[:-2])
    tiles = batch * ceil_div(m, tiling.m) * ceil_div(n, tiling.n)
    splits = max(1, min(machine.processors // max(tiles, 1), count // (8 * tiling.k), MOST_SPLITS))
    partial = Scratch(torch.float32, dweight.numel * splits) if splits > 1 else None
    shared = {"wide": needs_64_bits(dweight, dy, x), **ending.arguments(m)}
    upstream, image = _view(dy), _view(x)
    calls = [
        Call(
            kernels.conv2d_weight_gradient, tiles * splits, upstream, image, partial,
            *_axes(problem), Varying(count), Varying(splits), Varying(ceil_div(count, splits)),
            PRECISION="tf32" if tf32 and x.dtype == torch.float32 else "ieee",
            BLOCK_M=tiling.m, BLOCK_N=tiling.n, BLOCK_K=tiling.k,
            num_warps=tiling.warps, num_stages=tiling.stages, **shared,
        )
    ]  # fmt: skip
    if partial:
        calls.append(sum_splits(partial, batch, m, n, splits, shared))
    return Plan(machine, (ending.out, upstream[0], image[0]), calls)


def _validate(result: Spec, image: Spec, weight: Spec, window: Window) -> None:
    """In the direction of a plain convolution."""
    require_floats(output=result, input=image, weight=weight)
    shapes = f"images of shape {image.shape} and a weight of shape {weight.shape}"
    if any(len(spec.shape) != 4 for spec in (image, weight)):
        raise ValueError(f"conv2d takes four dimensions, not {shapes}")
    size = window.output_size(image.shape[2:], weight.shape[2:])
    if image.shape[1] != weight.shape[1] * window.groups or weight.shape[0] % window.groups:
        raise ValueError(f"{shapes} do not make {window.groups} groups of channels")
    expected = (image.shape[0], weight.shape[0], *size)
    if result.shape != expected:
        raise ValueError(f"{shapes} convolve to {expected}, not {result.shape}")


def _channels_adjoin(spec: Spec, per_group: int) -> bool:
    return allows_wide_loads(spec.permute(0, 2, 3, 1)) and per_group * spec.dtype.itemsize % 16 == 0


def _view(spec: Spec) -> tuple[Any, ...]:
    """The stride of an axis of size one means nothing, and must not hide alignment."""
    return Buffer.of(spec), *spec.broadcast_to(spec.shape, "").strides


def _axes(problem: ConvolutionProblem) -> list[tuple[int, ...]]:
    """All varying, so that the layers of a network share a few binaries."""
    columns = problem.size, problem.result_size, problem.taps, *problem.window[:3]
    return [tuple(map(Varying, axis)) for axis in zip(*columns, strict=True)]


def _as_matrices(ending: Ending, groups: int) -> None:
    """Give the ending's tensors the shape (group, *runs, pixels of a run, channels of a group)."""
    images, channels, height, width = ending.specs[ending.out].shape
    pixel_strides = [(spec.strides[0], *spec.strides[2:]) for spec in ending.specs.values()]
    sizes, merged = collapse((images, height, width), *pixel_strides)
    shape = (groups, *sizes, channels // groups)
    ending.specs = {
        buffer: Spec(shape, (shape[-1] * spec.strides[1], *own, spec.strides[1]), spec.dtype)
        for (buffer, spec), own in zip(ending.specs.items(), merged, strict=True)
    }
