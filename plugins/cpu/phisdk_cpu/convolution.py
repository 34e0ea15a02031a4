"""Convolution as matrix products with the image's windows, a band of them at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from operator import mul
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from phisdk.plugin import KernelContext, Launch, TensorMeta, shapes
from phisdk_cpu.arrays import BLOCK, Array, Shape, block_shape, cuts, quietly

_COLUMNS = 768
"""With fewer windows in a product, BLAS spends its time packing the filters."""
_CHANNELS = 8
"""The fewest channels that make a worthwhile inner loop."""


def windows(
    meta: TensorMeta, size: Shape, counts: Shape, attrs: dict[str, Any], fill: float = 0
) -> Callable[[Array], Array]:
    """From images to a padded, widened view of shape (..., *counts, *size)."""
    rank, wide = len(size), meta.dtype.compute.numpy
    stride, padding, dilation = attrs["stride"], attrs["padding"], attrs["dilation"]
    image = meta.shape[-rank:]
    sides = zip(image, counts, size, stride, padding, dilation, strict=True)
    padded = tuple(max((c - 1) * s + (k - 1) * d + 1, p + n) for n, c, k, s, p, d in sides)
    inside = (..., *(slice(p, p + n) for p, n in zip(padding, image, strict=True)))

    def view(x: Array) -> Array:
        lead = x.shape[:-rank]
        if padded == image:
            x = x.astype(wide, copy=False)
        else:
            x, given = np.empty_like(x, wide, shape=lead + padded), x
            x.fill(fill)
            x[inside] = given
        steps = map(mul, x.strides[-rank:] * 2, stride + dilation)
        return as_strided(x, lead + counts + size, (*x.strides[:-rank], *steps))

    return view


def convolution(ctx: KernelContext) -> Launch:
    (result,), (images, filters, _), groups = ctx.outputs, ctx.inputs, ctx.attrs["groups"]
    wide, rank = ctx.dtype.compute.numpy, images.ndim - 2
    batch, counts, size = images.shape[0], result.shape[2:], filters.shape[2:]
    channels, features = filters.shape[1], filters.shape[0] // groups
    depth, area = channels * math.prod(size), math.prod(counts)
    windows_of = windows(images, size, counts, ctx.attrs)

    # Columns are copied in the order of the input's memory, and the filters follow suit.
    places, taps = range(3, 3 + rank), range(3 + rank, 3 + 2 * rank)
    channels_last = channels > 1 and images.strides[1] < images.strides[-1]
    order = (1, 0, *places, *taps, 2) if channels_last else (1, 2, *taps, 0, *places)
    filter_order = (0, *range(2, 2 + rank), 1) if channels_last else range(2 + rank)

    budget = max(_COLUMNS, 2 * BLOCK // depth)
    together = math.ceil(batch / math.ceil(batch / max(min(budget, _COLUMNS) // area, 1)))
    least = (1, together, 1, *counts[1:])
    band = block_shape((groups, together, *counts), budget, least)
    bands = list(cuts((groups, together, counts[0]), band[:3]))
    by_feature = (result.strides[0], *result.strides[2:])
    merges = shapes.reshaped_strides(band[1:], by_feature, (math.prod(band[1:]),))
    direct = (
        result.dtype.numpy == wide
        and result.is_dense
        and bool(merges)
        and (merges == (1,) or result.strides[1] == 1)
    )
    pointwise = {*size, *ctx.attrs["stride"]} == {1} and not any(ctx.attrs["padding"])
    in_place = pointwise and images.is_dense

    def multiply(out: Array, patches: Array, weight: Array, bias: Array) -> None:
        columns = patches.transpose(order)
        if not in_place:
            columns = np.ascontiguousarray(columns)
        if channels_last:
            columns = columns.reshape(len(weight), -1, depth).mT
        else:
            columns = columns.reshape(len(weight), depth, -1)
        product = np.matmul(weight, columns, out.reshape(*out.shape[:2], -1) if direct else None)
        if bias is not None:
            np.add(product, bias, product)
        if not direct:
            out[...] = product.reshape(out.shape)

    def run(out: Array, x: Array, weight: Array, bias: Array) -> None:
        weight = np.ascontiguousarray(weight.transpose(filter_order), wide)
        weight = weight.reshape(groups, features, depth)
        bias = bias if bias is None else bias.reshape(groups, features, 1)
        out = out.reshape(batch, groups, features, *counts).transpose(1, 2, 0, *places)
        for first in range(0, batch, together):
            patches = windows_of(x[first : first + together])
            patches = patches.reshape(-1, groups, channels, *counts, *size)
            for group, _, rows in bands:
                target = out[group, :, first : first + together, rows]
                shift = bias if bias is None else bias[group]
                multiply(target, patches[:, group, :, rows], weight[group], shift)

    return quietly(run)


def is_depthwise_channels_last(ctx: KernelContext) -> bool:
    images, filters, _ = ctx.inputs
    one_each = filters.shape[:2] == (images.shape[1], 1) and images.shape[1] >= _CHANNELS
    return one_each and images.strides[1] == 1 and images.numel > 0


def depthwise(ctx: KernelContext) -> Launch:
    """Each channel has a filter of its own, so vectors run across channels and BLAS cannot help."""
    (result,), (images, filters, _), wide = ctx.outputs, ctx.inputs, ctx.dtype.compute.numpy
    channels, height, width = result.shape[1:]
    windows_of = windows(images, filters.shape[2:], (height, width), ctx.attrs)
    # Neighbouring windows join the channels in one long vector, where they are one step apart.
    joined = width if ctx.attrs["stride"][1] == 1 else 1

    def run(out: Array, x: Array, weight: Array, bias: Array) -> None:
        taps = np.tile(weight[:, 0].transpose(1, 2, 0).astype(wide, "C"), joined)
        for target, image in zip(out, x, strict=True):
            patches = windows_of(image).transpose(1, 2, 3, 4, 0)
            patches = patches.reshape(height, -1, joined, *patches.shape[2:])
            patches = np.moveaxis(patches, 2, 4).reshape(height, -1, *taps.shape)
            made = np.einsum("hwijc,ijc->hwc", patches, taps).reshape(height, width, channels)
            if bias is not None:
                np.add(made, bias, made)
            target[...] = made.transpose(2, 0, 1)

    return quietly(run)


def makes_many_channels(ctx: KernelContext) -> bool:
    return ctx.inputs[1].shape[1] >= _CHANNELS and ctx.inputs[0].numel > 0


def transposed(ctx: KernelContext) -> Launch:
    """Each tap's product is added to the image, which is built with its channels last."""
    (result,), (images, filters, _), groups = ctx.outputs, ctx.inputs, ctx.attrs["groups"]
    wide, counts, size = ctx.dtype.compute.numpy, images.shape[2:], filters.shape[2:]
    stride, padding, dilation = (ctx.attrs[name] for name in ("stride", "padding", "dilation"))
    padded = [n + 2 * border for n, border in zip(result.shape[2:], padding, strict=True)]
    inside = [slice(border, n - border) for n, border in zip(padded, padding, strict=True)]
    sides = zip(counts, size, stride, dilation, strict=True)
    reached = [[slice(i * d, i * d + n * s, s) for i in range(k)] for n, k, s, d in sides]
    together = max(_COLUMNS // math.prod(counts), 1)

    def run(out: Array, x: Array, weight: Array, bias: Array) -> None:
        weight = weight.reshape(groups, -1, filters.shape[1], math.prod(size))
        taps = weight.transpose(3, 0, 1, 2).astype(wide, "C")
        for first in range(0, len(x), together):
            part = np.moveaxis(x[first : first + together], 1, -1)
            rows = part.astype(wide, "C", copy=False).reshape(-1, *taps.shape[1:3]).swapaxes(0, 1)
            made = np.zeros((len(part), *padded, groups, filters.shape[1]), wide)
            for tap, cut in zip(taps, itertools.product(*reached), strict=True):
                target = made[:, *cut]
                np.add(target, np.matmul(rows, tap).swapaxes(0, 1).reshape(target.shape), target)
            made = made.reshape(len(part), *padded, -1)
            if bias is not None:
                np.add(made, bias, made)
            out[first : first + together] = np.moveaxis(made[:, *inside], -1, 1)

    return quietly(run)
