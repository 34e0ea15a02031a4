"""Convolution."""

from __future__ import annotations

import math

from phisdk.core.meta import result_type
from phisdk.core.tensor import Tensor
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.entry import op
from phisdk.dispatch.op import Result
from phisdk.dispatch.params import Input, Ints
from phisdk.dispatch.samples import Sample
from phisdk.ops._declare import NUMERIC, require, require_kind
from phisdk.ops._windows import Window, image_strides
from phisdk.ops.arithmetic import add
from phisdk.ops.products import matmul


@op(
    weights=("weight", "bias"),
    samples=[
        Sample((2, 3, 7, 6), (5, 3, 3, 2)),
        Sample((1, 4, 9, 8), (19, 4, 3, 3), (19,), (2, 1), 1),
        Sample((2, 4, 8, 9), (6, 2, 2, 3), None, 1, (0, 2), 2, 2),
        Sample((2, 17, 3, 3), (4, 17, 1, 1)),
    ],
)
def conv2d(
    x: Input,
    weight: Input,
    bias: Input | None = None,
    stride: Ints = (1, 1),
    padding: Ints = (0, 0),
    dilation: Ints = (1, 1),
    groups: int = 1,
) -> Result:
    """Correlate (N, C, H, W) images with (O, C / groups, KH, KW) filters.

    A kernel sees `stride`, `padding` and `dilation` as pairs.
    """
    require(x.ndim == weight.ndim == 4, f"expected 4-D input and weight, not {x} and {weight}")
    filters = weight.shape[0]
    require(
        groups > 0 and x.shape[1] == weight.shape[1] * groups and filters % groups == 0,
        f"a weight of {list(weight.shape)} in {groups} group(s) does not suit {list(x.shape)}",
    )
    require(not bias or bias.shape == (filters,), f"expected {filters} biases, not {bias}")
    require(stride, "stride must not be empty")
    attrs = {"stride": stride, "padding": padding, "dilation": dilation}
    shape = (x.shape[0], filters, *Window.of(weight.shape[2:], attrs).counts(x.shape[2:]))
    dtype = require_kind(result_type(filter(None, [x, weight, bias])), NUMERIC)
    return Result(shape, dtype, image_strides(shape, x, weight))


@conv2d.op.rewrite(
    lambda ctx: any(len(ctx.attrs[n]) == 1 for n in ("stride", "padding", "dilation"))
)
def _with_pairs(ctx: KernelContext, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    _, stride, padding, dilation, _ = Window.of(weight.shape[2:], ctx.attrs)
    return conv2d(x, weight, bias, stride, padding, dilation, ctx.attrs["groups"])


@conv2d.op.decomposed
def _conv2d(ctx: KernelContext, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    shape, groups = ctx.outputs[0].shape, ctx.attrs["groups"]
    depth = math.prod(weight.shape[1:])
    # With a bias to come, a narrow product would be rounded twice.
    dtype = ctx.dtype if bias is None else ctx.dtype.compute
    patches = Window.of(weight.shape[2:], ctx.attrs).over(x.astype(dtype)).permute(0, 1, 4, 5, 2, 3)
    columns = patches.reshape(shape[0], groups, depth, shape[2] * shape[3])
    out = matmul(weight.reshape(groups, shape[1] // groups, depth), columns).reshape(shape)
    return out if bias is None else add(out, bias[:, None, None], out=out)
