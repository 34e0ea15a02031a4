"""Batch norm. Softmax and the other norms are formulas, which run as fast as they would by hand."""

from __future__ import annotations

from phisdk.plugin import Formula, KernelContext, Launch, scalar
from phisdk_cpu.arrays import Array
from phisdk_cpu.formulas import evaluator


def batch_norm_inference(ctx: KernelContext) -> Launch:
    images, *parameters = ctx.inputs
    ones = (1,) * (images.ndim - 2)
    metas = [images, *(m and m.view(m.shape + ones, m.strides + ones) for m in parameters)]
    x, mean, var, weight, bias = (m and scalar.load(slot, m) for slot, m in enumerate(metas))
    scale = scalar.rsqrt(var + ctx.attrs["eps"])
    scale = scale if weight is None else scale * weight
    shift = (0 if bias is None else bias) - mean * scale
    formula = Formula(images.shape, (), ((x * scale + shift).to(ctx.dtype),))
    launch, column = evaluator(formula, ctx.outputs, metas), (..., *[None] * len(ones))

    def run(out: Array, x: Array, *parameters: Array) -> None:
        launch(out, x, *[p if p is None else p[column] for p in parameters])

    return run
