"""Convolution as matrix products with the image's windows, a band of them at a time."""

from __future__ import annotations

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
