"""Convolution in two and three dimensions, its transpose, and the gradient of its weight."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from phisdk.core.meta import result_type
from phisdk.core.shapes import Shape
from phisdk.core.tensor import Tensor
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.entry import OpFunction, op
from phisdk.dispatch.op import Result
from phisdk.dispatch.params import Input, Ints
from phisdk.dispatch.samples import Data, Sample
from phisdk.ops._declare import NUMERIC, per_dim, refuse_float8, require, require_kind
from phisdk.ops._windows import Window, image_strides
from phisdk.ops.arithmetic import add
from phisdk.ops.products import matmul

_PER_DIM = ("stride", "padding", "output_padding", "dilation")


def _window(rank: int, x: Input, weight: Shape, channels: int, **attrs: Any) -> Window:
    """Checks what every form of convolution needs. `x` should have `channels`."""
    require(
        x.ndim == len(weight) == rank + 2,
        f"expected {rank + 2}-D input and weight, not shapes {list(x.shape)} and {list(weight)}",
    )
    groups = attrs["groups"]
    require(
        groups > 0 and x.shape[1] == channels and weight[0] % groups == 0,
        f"a weight of {list(weight)} in {groups} group(s) does not suit {list(x.shape)}",
    )
    require(attrs["stride"], "stride must not be empty")
    return Window.of(rank, weight[2:], attrs)


def _result(shape: Shape, x: Input, weight: Input, bias: Input | None = None) -> Result:
    require(not bias or bias.shape == shape[1:2], f"expected {shape[1]} biases, not {bias}")
    dtype = require_kind(result_type(filter(None, [x, weight, bias])), NUMERIC)
    return Result(shape, refuse_float8(dtype), image_strides(shape, x.ndim - 2, x, weight))


def _spelled_out(function: OpFunction, rank: int) -> OpFunction:
    """Kernels see each window attribute once for every dimension."""

    def short(ctx: KernelContext) -> list[str]:
        return [name for name in _PER_DIM if len(ctx.attrs.get(name, ())) == 1]

    @function.op.rewrite(short)
    def restate(ctx: KernelContext, *inputs: Tensor) -> Tensor:
        return function(**ctx.arguments(inputs) | {n: ctx.attrs[n] * rank for n in short(ctx)})

    return function


def _columns(window: Window, x: Tensor, groups: int) -> Tensor:
    """Every window as a column: (N, groups, channels of a group x taps, windows)."""
    patches, rank = window.over(x), window.rank
    places, taps = range(2, 2 + rank), range(2 + rank, 2 + 2 * rank)
    depth = x.shape[1] // groups * math.prod(window.size)
    count = math.prod(patches.shape[2 : 2 + rank])
    return patches.permute(0, 1, *taps, *places).reshape(x.shape[0], groups, depth, count)


def _filters(weight: Tensor, groups: int) -> Tensor:
    return weight.reshape(groups, len(weight) // groups, math.prod(weight.shape[1:]))


def _by_group(x: Tensor, groups: int) -> Tensor:
    return x.reshape(len(x), groups, x.shape[1] // groups, math.prod(x.shape[2:]))


def _biased(out: Tensor, bias: Tensor | None) -> Tensor:
    return out if bias is None else add(out, bias.view(len(bias), *(1,) * (out.ndim - 2)))


def _convolve(ctx: KernelContext, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    window, groups = Window.of(x.ndim - 2, weight.shape[2:], ctx.attrs), ctx.attrs["groups"]
    # With a bias to come, a narrow product would be rounded twice.
    x = x.astype(ctx.dtype if bias is None else ctx.dtype.compute)
    out = matmul(_filters(weight, groups), _columns(window, x, groups))
    return _biased(out.reshape(ctx.outputs[0].shape), bias)


def _convolution(rank: int, samples: Sequence[Sample]) -> OpFunction:
    @op(f"conv{rank}d", decomposition=_convolve, weights=("weight", "bias"), samples=samples)
    def declaration(
        x: Input,
        weight: Input,
        bias: Input | None = None,
        stride: Ints = (1,) * rank,
        padding: Ints = (0,) * rank,
        dilation: Ints = (1,) * rank,
        groups: int = 1,
    ) -> Result:
        """Correlate (N, C, *image) inputs with (O, C / groups, *kernel) filters.

        A kernel sees `stride`, `padding` and `dilation` once for each dimension of the image.
        """
        attrs = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        window = _window(rank, x, weight.shape, sum(weight.shape[1:2]) * groups, **attrs)
        return _result((x.shape[0], weight.shape[0], *window.counts(x.shape[2:])), x, weight, bias)

    return _spelled_out(declaration, rank)


def _scatter_filters(ctx: KernelContext, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rank, groups, shape = x.ndim - 2, ctx.attrs["groups"], ctx.outputs[0].shape
    window = Window.of(rank, weight.shape[2:], ctx.attrs)
    columns = matmul(_filters(weight, groups).mT, _by_group(x.astype(ctx.dtype.compute), groups))
    patches = columns.reshape(*shape[:2], *window.size, *x.shape[2:])
    patches = patches.permute(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
    return _biased(window.fold(patches, shape[2:]), bias)


def _transposed(rank: int, samples: Sequence[Sample]) -> OpFunction:
    name = f"conv_transpose{rank}d"

    @op(name, decomposition=_scatter_filters, weights=("weight", "bias"), samples=samples)
    def declaration(
        x: Input,
        weight: Input,
        bias: Input | None = None,
        stride: Ints = (1,) * rank,
        padding: Ints = (0,) * rank,
        output_padding: Ints = (0,) * rank,
        groups: int = 1,
        dilation: Ints = (1,) * rank,
    ) -> Result:
        """The adjoint of convolution, with (C, O / groups, *kernel) filters.

        It is also the gradient of a convolution's input.
        """
        attrs = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        window = _window(rank, x, weight.shape, sum(weight.shape[:1]), **attrs)
        extras, image = per_dim(output_padding, rank, "output_padding", 0), []
        for i, extra in enumerate(extras):
            fits = extra < max(window.stride[i], window.dilation[i])
            require(fits, "output padding must be smaller than either stride or dilation")
            spanned = (x.shape[2 + i] - 1) * window.stride[i] + window.reach[i]
            image.append(spanned + extra - 2 * window.padding[i])
        require(min(*image, *x.shape[2:]) > 0, f"{x} gives an image of {image}, which is too small")
        return _result((x.shape[0], weight.shape[1] * groups, *image), x, weight, bias)

    return _spelled_out(declaration, rank)


def _correlate(ctx: KernelContext, grad: Tensor, x: Tensor) -> Tensor:
    window, groups = Window.of(x.ndim - 2, ctx.attrs["kernel_size"], ctx.attrs), ctx.attrs["groups"]
    rank, counts, shape = window.rank, grad.shape[2:], ctx.outputs[0].shape
    # The batch joins the windows, so that one product sums over both.
    patches = window.over(x).permute(1, *window.axes, 0, *range(2, 2 + rank))
    depth = len(x) * math.prod(counts)
    rows = grad.transpose(0, 1).reshape(groups, shape[0] // groups, depth)
    return matmul(rows, patches.reshape(groups, math.prod(shape[1:]), depth).mT).reshape(shape)


def _weight_gradient(rank: int, samples: Sequence[Sample]) -> OpFunction:
    @op(f"conv{rank}d_weight_gradient", decomposition=_correlate, samples=samples)
    def declaration(
        grad: Input,
        x: Input,
        kernel_size: Ints,
        stride: Ints = (1,) * rank,
        padding: Ints = (0,) * rank,
        dilation: Ints = (1,) * rank,
        groups: int = 1,
    ) -> Result:
        """The gradient of a convolution's weight, from that of its result and from its input."""
        require(grad.ndim == x.ndim == rank + 2 and groups > 0, f"{grad} does not suit {x}")
        shape = (grad.shape[1], x.shape[1] // groups, *per_dim(kernel_size, rank, "kernel_size"))
        attrs = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        counts = _window(rank, x, shape, shape[1] * groups, **attrs).counts(x.shape[2:])
        expected = (x.shape[0], shape[0], *counts)
        require(grad.shape == expected, f"expected a gradient of shape {expected}, not {grad}")
        return _result(shape, x, grad)

    return _spelled_out(declaration, rank)


conv2d = _convolution(
    2,
    [
        Sample((2, 3, 7, 6), (5, 3, 3, 2)),
        Sample((1, 4, 9, 8), (19, 4, 3, 3), (19,), (2, 1), 1),
        Sample((2, 4, 8, 9), (6, 2, 2, 3), None, 1, (0, 2), 2, 2),
        Sample((2, 17, 3, 3), (4, 17, 1, 1)),
        Sample((2, 16, 7, 6), (16, 1, 3, 3), (16,), 1, 1, 1, 16),
    ],
)
conv3d = _convolution(3, [Sample((2, 4, 5, 4, 6), (6, 2, 3, 1, 2), (6,), (2, 1, 1), 1, 1, 2)])
conv_transpose2d = _transposed(
    2,
    [
        Sample((2, 3, 4, 5), (3, 5, 3, 2)),
        Sample((1, 4, 5, 4), (4, 3, 3, 3), (6,), (2, 3), 1, (1, 0), 2, (1, 2)),
    ],
)
conv_transpose3d = _transposed(3, [Sample((2, 2, 3, 2, 4), (2, 3, 2, 3, 1), (3,), 2, (1, 1, 0))])
conv2d_weight_gradient = _weight_gradient(
    2,
    [
        Sample(Data((2, 5, 5, 5), -1, 1), (2, 3, 7, 6), (3, 2)),
        Sample(Data((1, 6, 5, 6), -1, 1), (1, 4, 9, 8), (3, 3), (2, 1), 1, (1, 2), 2),
    ],
)
conv3d_weight_gradient = _weight_gradient(
    3, [Sample(Data((2, 3, 2, 3, 3), -1, 1), (2, 2, 4, 3, 5), (3, 1, 3))]
)
