"""Joining, padding and reordering."""

from __future__ import annotations

from functools import reduce

from phisdk.core.dtype import promote_types
from phisdk.core.layout import DataLayout
from phisdk.core.shapes import wrap_dim
from phisdk.core.tensor import Tensor
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.entry import op
from phisdk.dispatch.op import Result
from phisdk.dispatch.params import Dims, Input, Inputs, Ints, Scalar, Tensors
from phisdk.dispatch.samples import Sample
from phisdk.ops import scalar as s
from phisdk.ops._declare import formula_op, require, suggested_layout
from phisdk.ops._overflow import fitting
from phisdk.ops.creation import arange, copy_, empty
from phisdk.ops.indexing import index_select
from phisdk.ops.scalar import Expr


def _fresh(ctx: KernelContext) -> Tensor:
    (out,) = ctx.outputs
    return empty(out.shape, ctx.dtype, ctx.place, suggested_layout(out))


def _layout(tensors: Inputs) -> DataLayout:
    channels_last = all(suggested_layout(t) is DataLayout.NHWC for t in tensors)
    return DataLayout.NHWC if channels_last else DataLayout.NCHW


@op(samples=[Sample([(2, 67), (3, 67)]), Sample([(2, 1, 4), (2, 0, 4), (2, 3, 4)], 1)])
def cat(tensors: Inputs, dim: int = 0) -> Result:
    """The tensors end to end along `dim`. One of shape (0,) is skipped, whatever the rank."""
    require(tensors, "expected a non-empty list of tensors")
    require(all(t.ndim for t in tensors), "a zero-dimensional tensor cannot be concatenated")
    parts = [t for t in tensors if t.shape != (0,)] or tensors[:1]
    first = parts[0].shape
    dim = 0 if first == (0,) else wrap_dim(dim, len(first))
    for t in parts:
        require(
            t.ndim == len(first)
            and t.shape[:dim] + t.shape[dim + 1 :] == first[:dim] + first[dim + 1 :],
            f"Sizes of tensors must match except in dimension {dim}: {first} and {t.shape}",
        )
    shape = (*first[:dim], sum(t.shape[dim] for t in parts), *first[dim + 1 :])
    dtype = reduce(promote_types, [t.dtype for t in tensors])
    return Result(shape, dtype, _layout(parts).strides(shape))


@cat.op.rewrite(lambda ctx: ctx.attrs["dim"] < 0 or not all(meta.numel for meta in ctx.inputs))
def _cat_without_empties(ctx: KernelContext, *tensors: Tensor) -> Tensor:
    parts = [t.astype(ctx.dtype) for t in tensors if t.numel]
    return cat(parts, wrap_dim(ctx.attrs["dim"], parts[0].ndim))


@cat.op.decomposed
def _cat(ctx: KernelContext, *tensors: Tensor) -> Tensor:
    out, dim, start = _fresh(ctx), ctx.attrs["dim"], 0
    for part in tensors:
        copy_(out.narrow(dim, start, part.shape[dim]), part)
        start += part.shape[dim]
    return out


def stack(tensors: Tensors, dim: int = 0) -> Tensor:
    """The tensors side by side along a new dimension."""
    require(len({t.shape for t in tensors}) == 1, "stack takes one or more tensors of one shape")
    shape = tensors[0].shape
    dim = wrap_dim(dim, len(shape) + 1)
    if dim == len(shape) or not tensors[0].numel:
        return cat([t.unsqueeze(dim) for t in tensors], dim)
    return cat(tensors, dim).view(*shape[:dim], len(tensors), *shape[dim:])


@op(
    number_checks={"value": fitting},
    samples=[Sample((3, 5), (1, 2)), Sample((2, 4, 5), (0, 1, -1, 2), 3)],
)
def pad(x: Input, widths: Ints, value: Scalar = 0) -> Result:
    """Add `value` before and after the last dimension, then the one before it, and so on.

    A negative width crops.
    """
    require(len(widths) % 2 == 0 and len(widths) <= 2 * x.ndim, f"{widths} cannot pad {x}")
    shape = list(x.shape)
    for i, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        require(shape[-i] + min(before, 0) + min(after, 0) >= 0, f"{widths} crops more than {x}")
        shape[-i] += before + after
    return Result(tuple(shape), x.dtype, _layout([x]).strides(tuple(shape)))


@pad.op.decomposed
def _pad(ctx: KernelContext, x: Tensor, value: Scalar) -> Tensor:
    inner = out = copy_(_fresh(ctx), value)
    widths = ctx.attrs["widths"]
    for i, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        kept = x.shape[-i] + min(before, 0) + min(after, 0)
        x, inner = x.narrow(-i, max(-before, 0), kept), inner.narrow(-i, max(before, 0), kept)
    copy_(inner, x)
    return out


@op(samples=[Sample((3, 67), 1), Sample((2, 3, 4), (0, 2))])
def flip(x: Input, dims: Dims) -> Result:
    """Reverse the order along `dims`."""
    return Result(x.shape, x.dtype, x.like().strides)


@flip.op.decomposed
def _flip(x: Tensor, dims: Dims) -> Tensor:
    for dim in dims:
        x = index_select(x, dim, arange(x.shape[dim] - 1, -1, -1, place=x.place))
    return x


def _above(ctx: KernelContext, diagonal: Expr) -> Expr:
    """How far each position lies above the given diagonal."""
    rank = ctx.inputs[0].ndim
    return s.index((rank - 1,)) - s.index((rank - 2,)) - diagonal


def _triangle(x: Input) -> Result:
    require(x.ndim >= 2, f"expected a matrix or a batch of them, not {x}")
    return Result(x.shape, x.dtype)


_TRIANGLES = [Sample((5, 67)), Sample((2, 4, 3), -1), Sample((4, 4), 2)]


@formula_op(lambda ctx, x, k: s.where(_above(ctx, k) <= 0, x, False), samples=_TRIANGLES)
def tril(x: Input, diagonal: Scalar = 0) -> Result:
    """Zero above the given diagonal."""
    return _triangle(x)


@formula_op(lambda ctx, x, k: s.where(_above(ctx, k) >= 0, x, False), samples=_TRIANGLES)
def triu(x: Input, diagonal: Scalar = 0) -> Result:
    """Zero below the given diagonal."""
    return _triangle(x)
