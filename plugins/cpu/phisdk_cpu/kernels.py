"""Which function builds the kernel of which op. Every one takes any strides."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from phisdk.plugin import Backend, DataLayout, KernelContext, Launch
from phisdk_cpu import (
    arrangement,
    attention,
    convolution,
    formulas,
    indexing,
    normalization,
    ordering,
    pooling,
)
from phisdk_cpu.products import fused_matmul, matmul


def _has_data(ctx: KernelContext) -> bool:
    return all(meta.numel for meta in ctx.tensors.values())


def register(backend: Backend) -> None:
    def add(
        op: str, build: Callable[[KernelContext], Launch], supports: Any = None, name: str = ""
    ) -> None:
        options = {"supports": supports, "name": name or op}
        backend.kernel(op, layout=DataLayout.ANY, builds=True, **options)(build)

    backend.formulas(name="numpy")(formulas.build)
    add("matmul", matmul)
    add("fused_matmul", fused_matmul)
    add("conv2d", convolution.depthwise, convolution.is_depthwise_channels_last, "depthwise")
    for rank in ("2d", "3d"):
        add(f"conv{rank}", convolution.convolution, _has_data)
        add(f"conv_transpose{rank}", convolution.transposed, convolution.makes_many_channels)
        add(f"max_pool{rank}", pooling.max_pool)
        add(f"avg_pool{rank}", pooling.avg_pool)
    add("scaled_dot_product_attention", attention.attention, attention.batches_agree)
    add("batch_norm_inference", normalization.batch_norm_inference)
    add("gather", indexing.gather)
    add("scatter_", indexing.scatter_)
    add("index_select", indexing.index_select)
    add("embedding", indexing.embedding)
    add("cat", arrangement.cat)
    add("pad", arrangement.pad)
    add("flip", arrangement.flip)
    add("cumsum", ordering.scan)
    add("cumprod", ordering.scan)
    add("argsort", ordering.argsort)
    add("topk", ordering.topk)
    add("argmax", ordering.search, ordering.searches_one_or_all)
    add("argmin", ordering.search, ordering.searches_one_or_all)
