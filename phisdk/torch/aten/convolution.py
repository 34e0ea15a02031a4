"""Convolution, its backward pass, and unfolding an image into columns."""

from __future__ import annotations

import math
from typing import Any

from phisdk import ops
from phisdk.core.dtype import DataType
from phisdk.core.layout import DataLayout
from phisdk.core.tensor import Tensor
from phisdk.ops._declare import per_dim, require
from phisdk.ops._windows import Window
from phisdk.torch.aten._arguments import Sizes, dense_copy, finished, same_dtype, suggested_layout
from phisdk.torch.aten._table import decline_unless, lowers, refuse_unless

_FORWARD = {4: ops.conv2d, 5: ops.conv3d}
_TRANSPOSED = {4: ops.conv_transpose2d, 5: ops.conv_transpose3d}
_WEIGHT_GRADIENT = {4: ops.conv2d_weight_gradient, 5: ops.conv3d_weight_gradient}


def _with_height(stride: Sizes, padding: Sizes, dilation: Sizes, *rest: Any) -> tuple[Any, ...]:
    """The options of a 1-D convolution, for images one element high."""
    transposed, extra, groups = rest
    return (1, *stride), (0, *padding), (1, *dilation), transposed, (0, *extra[:1]), groups


@lowers("convolution convolution_overrideable")
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    same_dtype(x, weight, bias)
    fits = x.ndim == weight.ndim and 3 <= x.ndim <= 5 and x.dtype is not DataType.bool
    require(fits, f"a weight of {weight.meta} cannot convolve {x.meta}")
    require(len(weight), f"a weight of {weight.meta} has no filters")
    require(all(x.shape[2:]) or not all(x.shape[:2]), f"only the batch of {x.meta} may be empty")
    if x.ndim == 3:
        images = x.contiguous().unsqueeze(2), weight.unsqueeze(2)
        return convolution(*images, bias, *_with_height(*options)).squeeze(2).contiguous()
    stride, padding, dilation, transposed, extra, groups = options
    if transposed:
        return _TRANSPOSED[x.ndim](x, weight, bias, stride, padding, extra, groups, dilation)
    return _FORWARD[x.ndim](x, weight, bias, stride, padding, dilation, groups)


def _unreached(x: Tensor, window: Window) -> list[int]:
    """How much of each dimension of `x` lies past the last window."""
    sides = zip(x.shape[2:], window.reach, window.stride, window.padding, strict=True)
    return [(n + 2 * border - reach) % step for n, reach, step, border in sides]


@lowers("convolution_backward")
def convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, _: Any, *options: Any) -> Any:
    if x.ndim == 3:
        images = (t.unsqueeze(2) for t in (grad, x, weight))
        *found, bias = convolution_backward(*images, _, *_with_height(*options[:-1]), options[-1])
        return *(t if t is None else t.squeeze(2).contiguous() for t in found), bias
    decline_unless(not x.dtype.is_complex, "the input is complex")
    stride, padding, dilation, transposed, _, groups, wanted = options
    attrs = {"stride": stride, "padding": padding, "dilation": dilation}
    window = Window.of(x.ndim - 2, weight.shape[2:], {k: tuple(v) for k, v in attrs.items()})
    channels_last = DataLayout.NHWC in (suggested_layout(x), suggested_layout(weight))
    layout = DataLayout.NHWC if channels_last else DataLayout.NCHW
    dx = dweight = dbias = None
    if transposed:
        # Output padding of a stride or more adds windows that the input never had.
        counts = window.counts(grad.shape[2:])
        surplus = [
            n for have, want in zip(counts, x.shape[2:], strict=True) for n in (have - want, 0)
        ]
        if wanted[0]:
            dx = _FORWARD[x.ndim](grad, weight, None, groups=groups, **attrs)
            dx = dx[..., *map(slice, x.shape[2:])]
        pair = (ops.pad(x, surplus[::-1]) if any(surplus) else x), grad
    else:
        if wanted[0]:
            extra = _unreached(x, window)
            dx = _TRANSPOSED[x.ndim](grad, weight, output_padding=extra, groups=groups, **attrs)
        pair = grad, x
    if wanted[1]:
        dweight = _WEIGHT_GRADIENT[x.ndim](*pair, window.size, groups=groups, **attrs)
    if wanted[2]:
        dbias = ops.sum(grad, (0, *range(2, x.ndim)))
    return *(t if t is None else t.contiguous(layout) for t in (dx, dweight)), dbias


def _window(size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Window:
    given = {"dilation": tuple(dilation), "padding": tuple(padding), "stride": tuple(stride)}
    return Window.of(2, tuple(size), given)


@lowers("im2col")
def im2col(x: Tensor, *options: Sizes) -> Tensor:
    require(x.ndim in (3, 4) and all(x.shape[-3:]), f"expected a 3-D or 4-D image, not {x.meta}")
    refuse_unless(not x.dtype.is_integer, "it does not take integers")
    patches = _window(*options).over(x)
    columns = dense_copy(patches.permute(*range(x.ndim - 2), -2, -1, -4, -3))
    return columns.flatten(-2).flatten(-4, -2)


@lowers("col2im")
def col2im(columns: Tensor, size: Sizes, *options: Sizes) -> Tensor:
    window, image = _window(*options), per_dim(tuple(size), 2, "output_size", 0)
    counts, taps = window.counts(image), math.prod(window.size)
    fits = columns.ndim in (2, 3) and columns.shape[-2] and columns.shape[-2] % taps == 0
    require(
        fits and columns.shape[-1] == math.prod(counts), f"{columns.meta} does not fold to {image}"
    )
    patches = columns.reshape(*columns.shape[:-2], columns.shape[-2] // taps, *window.size, *counts)
    patches = patches.permute(*range(columns.ndim - 1), -2, -1, -4, -3)
    return finished(window.fold(patches, image), columns.dtype)


@lowers("unfold_backward")
def unfold_backward(grad: Tensor, shape: Sizes, dim: int, size: int, step: int) -> Tensor:
    if not shape or not grad.numel:
        return ops.sum(grad).expand(shape).contiguous()
    patches = grad.movedim(dim % len(shape), -2)
    folded = Window((size,), (step,), (0,), (1,)).fold(patches, (shape[dim],))
    return finished(folded.movedim(-1, dim), grad.dtype)
