"""Matrix products, on BLAS."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from phisdk.plugin import DataType, Formula, KernelContext, Launch, TensorMeta, scalar
from phisdk_cpu.arrays import BLOCK, Array, quiet_context
from phisdk_cpu.casts import caster
from phisdk_cpu.formulas import evaluator


def suits_blas(meta: TensorMeta) -> bool:
    """Whether each matrix has one contiguous dimension, and does not overlap itself."""
    (rows, columns), (down, across) = meta.shape[-2:], meta.strides[-2:]
    return (across == 1 and down >= columns) or (down == 1 and across >= rows)


def as_matrices(meta: TensorMeta, dtype: DataType) -> Callable[[Array], Array] | None:
    """What makes an operand fit for BLAS in `dtype`; None if it already is."""
    if suits_blas(meta) and meta.dtype is dtype:
        return None
    if suits_blas(meta) and not meta.repeats_elements:
        return caster(meta.dtype, dtype, meta.numel)
    once = tuple(slice(None) if stride else slice(1) for stride in meta.strides[:-2])
    return lambda x: x[once].astype(dtype.numpy, "C")


def matmul(ctx: KernelContext) -> Launch:
    wide, (result,), (rows, weights, shift) = ctx.dtype.compute, ctx.outputs, ctx.inputs
    left, right = as_matrices(rows, wide), as_matrices(weights, wide)
    direct = result.dtype is wide and suits_blas(result)
    multiply: np.ufunc = np.multiply if rows.shape[-1] == 1 else np.matmul
    narrow = caster(wide, result.dtype, result.numel)
    # Weights that must be converted go a panel at a time, so that the copy stays in the cache.
    columns = weights.shape[-1]
    width = max(2 * BLOCK * columns // (weights.numel or 1), 4 * result.shape[-2], 64)
    panels = [slice(start, start + width) for start in range(0, columns, width)]

    def run(out: Array, a: Array, b: Array, bias: Array) -> None:
        a, product = left(a) if left else a, out if direct else np.empty(result.shape, wide.numpy)
        if right is None:
            multiply(a, b, product)
        else:
            for panel in panels:
                multiply(a, right(b[..., panel]), product[..., panel])
        if bias is not None:
            np.add(product, bias, product)
        if not direct:
            out[...] = narrow(product)

    if direct and not (left or right or shift):
        return lambda out, a, b, bias: quiet_context().run(multiply, a, b, out)
    return lambda out, a, b, bias: quiet_context().run(run, out, a, b, bias)


def fused_matmul(ctx: KernelContext) -> Launch:
    (result,), (_, _, bias, *operands), wide = ctx.outputs, ctx.inputs, ctx.dtype.compute
    product = result.like(None, wide)
    multiply = matmul(ctx.replace(inputs=(*ctx.inputs[:2], None), outputs=(product,)))
    metas = [product, bias, *operands]
    total, shift, *terms = (meta and scalar.load(slot, meta) for slot, meta in enumerate(metas))
    value = ctx.attrs["body"](total if shift is None else total + shift, *terms)
    finish = evaluator(Formula(result.shape, (), (value.to(result.dtype),)), [result], metas)

    def run(out: Array, a: Array, b: Array, *others: Array) -> None:
        made = out if product is result and not ctx.has_out else np.empty_like(out, wide.numpy)
        multiply(made, a, b, None)
        finish(out, made, *others)

    return run
