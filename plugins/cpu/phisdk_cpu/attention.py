"""Attention, a block of queries at a time, so that the scores never leave the cache."""

from __future__ import annotations

import numpy as np

from phisdk.plugin import DataType, KernelContext, Launch
from phisdk_cpu.arrays import BLOCK, Array, block_shape, cut_of, cuts, quietly
from phisdk_cpu.products import as_matrices
from phisdk_cpu.reducers import row_peaks, row_sums

_QUERIES = 128
"""With fewer queries in a product, BLAS spends its time packing the keys."""


def batches_agree(ctx: KernelContext) -> bool:
    operands, lead = ctx.inputs[:3], -3 if ctx.attrs["enable_gqa"] else -2
    return all(meta.numel for meta in operands) and len({m.shape[:lead] for m in operands}) == 1


def attention(ctx: KernelContext) -> Launch:
    query, key, value, given_mask = ctx.inputs
    wide, is_causal, scale = ctx.dtype.compute, ctx.attrs["is_causal"], ctx.attrs["scale"]
    scale = np.array(query.shape[-1] ** -0.5 if scale is None else scale, wide.numpy)
    zero, one, hidden = (np.array(number, wide.numpy) for number in (0, 1, -np.inf))
    as_written = ctx.attrs["as_written"]
    lowest = hidden if as_written else np.array(np.finfo(wide.numpy).min)
    fit_keys, fit_values = as_matrices(key, wide), as_matrices(value, wide)

    # The query heads that share a key head get a dimension of their own, along which keys repeat.
    rows, keys = query.shape[:-1], key.shape[-2]
    mask_shape = given_mask and (1,) * (query.ndim - given_mask.ndim) + given_mask.shape
    grouped = query.shape[:-2] != key.shape[:-2]
    if grouped:
        heads = (key.shape[-3], rows[-2] // key.shape[-3])
        rows = (*rows[:-2], *heads, rows[-1])
        if mask_shape:
            split = heads if mask_shape[-3] > 1 else (1, 1)
            mask_shape = (*mask_shape[:-3], *split, *mask_shape[-2:])
    block = block_shape(rows, 2 * BLOCK // keys, (1,) * (len(rows) - 1) + (_QUERIES,))
    if is_causal:
        block = (*block[:-1], min(block[-1], _QUERIES))

    def attend(out: Array, q: Array, k: Array, v: Array, mask: Array, first: int) -> None:
        if is_causal:
            seen = first + q.shape[-2]
            k, v = k[..., :seen, :], v[..., :seen, :]
            mask = mask if mask is None else mask[..., :seen]
        scores = np.matmul(np.multiply(q, scale, order="C"), k.mT)
        if mask is not None and mask.dtype == np.bool:
            np.copyto(scores, hidden, where=~mask)
        elif mask is not None:
            np.add(scores, mask, scores)
        if is_causal:
            edge = scores[..., first:]
            np.copyto(edge, hidden, where=~np.tri(*edge.shape[-2:], dtype=np.bool))
        # A row with nothing to attend to gets a finite peak, weights of 0 and a total of 1.
        np.subtract(scores, np.maximum(row_peaks(np.maximum, scores), lowest), scores)
        np.exp(scores, scores)
        np.divide(np.matmul(scores, v), np.maximum(row_sums(scores), one), out, casting="unsafe")

    def run(out: Array, q: Array, k: Array, v: Array, mask: Array) -> None:
        k, v = fit_keys(k) if fit_keys else k, fit_values(v) if fit_values else v
        if grouped:
            out, q = out.reshape(*rows, -1), q.reshape(*rows, -1)
            k, v = k[..., None, :, :], v[..., None, :, :]
        if mask is not None:
            if given_mask.dtype is not DataType.bool:
                mask = mask.astype(wide.numpy, copy=False)
            elif not as_written:
                mask = np.where(mask, zero, hidden)
            mask = mask.reshape(mask_shape)
        if block == rows:
            return attend(out, q, k, v, mask, 0)
        for cut in cuts(rows, block):
            shared_k, shared_v = (x[cut_of(x.shape, cut[:-1])] for x in (k, v))
            part = mask if mask is None else mask[cut_of(mask_shape, cut)]
            attend(out[cut], q[cut], shared_k, shared_v, part, cut[-1].start)

    return quietly(run)
