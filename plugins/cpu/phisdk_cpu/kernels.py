"""Which function builds the kernel of which op. Every one takes any strides."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from phisdk.plugin import Backend, DataLayout, KernelContext, Launch, ops
from phisdk_cpu import arrangement, attention, formulas, indexing, normalization, ordering
from phisdk_cpu.convolution import convolution
from phisdk_cpu.products import fused_matmul, matmul


def _has_data(ctx: KernelContext) -> bool:
    return all(meta.numel for meta in ctx.tensors.values())


def register(backend: Backend) -> None:
    def add(op: Any, build: Callable[[KernelContext], Launch], supports: Any = None) -> None:
        options = {"supports": supports, "name": op.__name__}
        backend.kernel(op, layout=DataLayout.ANY, builds=True, **options)(build)

    backend.formulas(name="numpy")(formulas.build)
    add(ops.matmul, matmul)
    add(ops.fused_matmul, fused_matmul)
    add(ops.conv2d, convolution, _has_data)
    add(ops.conv3d, convolution, _has_data)
    add(ops.scaled_dot_product_attention, attention.attention, attention.batches_agree)
    add(ops.batch_norm_inference, normalization.batch_norm_inference)
    add(ops.gather, indexing.gather)
    add(ops.scatter_, indexing.scatter_)
    add(ops.index_select, indexing.index_select)
    add(ops.embedding, indexing.embedding)
    add(ops.cat, arrangement.cat)
    add(ops.pad, arrangement.pad)
    add(ops.flip, arrangement.flip)
    add(ops.cumsum, ordering.scan)
    add(ops.cumprod, ordering.scan)
    add(ops.argsort, ordering.argsort)
    add(ops.topk, ordering.topk)
    add(ops.argmax, ordering.search, ordering.searches_one_or_all)
    add(ops.argmin, ordering.search, ordering.searches_one_or_all)
