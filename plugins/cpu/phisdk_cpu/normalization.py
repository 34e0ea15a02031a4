"""Batch norm. Softmax and the other norms are formulas, which run as fast as they would by hand."""

from __future__ import annotations

from phisdk.plugin import Formula, KernelContext, Launch, TensorMeta, scalar
from phisdk_cpu.arrays import Array, quietly
from phisdk_cpu.formulas import evaluator


def batch_norm_inference(ctx: KernelContext) -> Launch:
    images, wide, eps = ctx.inputs[0], ctx.dtype.compute, ctx.attrs["eps"]
    column = TensorMeta(images.place, wide, (images.shape[1], *(1,) * (images.ndim - 2)))
    metas = [images, column, column]
    x, scale, shift = (scalar.load(slot, meta) for slot, meta in enumerate(metas))
    formula = Formula(images.shape, (), ((x * scale + shift).to(ctx.dtype),))
    multiply_add = evaluator(formula, ctx.outputs, metas)

    def run(out: Array, x: Array, mean: Array, var: Array, weight: Array, bias: Array) -> None:
        scale = (1 if weight is None else weight) / (var.astype(wide.numpy) + eps) ** 0.5
        shift = (0 if bias is None else bias) - mean * scale
        multiply_add(out, x, scale.reshape(column.shape), shift.reshape(column.shape))

    return quietly(run)
