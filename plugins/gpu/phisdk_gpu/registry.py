"""What the plugin adds to the kernels of its Triton dialect. The first that accepts a call runs."""

from __future__ import annotations

from functools import partial
from operator import attrgetter

from phisdk.plugin import ALL_DTYPES, FLOATS, Backend, DataLayout, TritonDialect, ops
from phisdk.triton.library import KERNEL_FLOATS
from phisdk_gpu import replay, vendor
from phisdk_gpu.collectives import Collectives


def register(backend: Backend) -> None:
    _register_vendor(backend)
    backend.generate(TritonDialect(machine=attrgetter("machine")))
    backend.compiler()(replay.compile_region)
    backend.collectives(Collectives)


def _register_vendor(backend: Backend) -> None:
    kernel = partial(backend.kernel, layout=DataLayout.ANY, dtypes=KERNEL_FLOATS, builds=True)
    kernel(ops.matmul, name="cublas_matmul", dtypes=FLOATS, supports=vendor.cublas_is_faster)(
        vendor.matmul
    )
    for op in (ops.conv2d, ops.conv_transpose2d, ops.conv3d, ops.conv_transpose3d):
        kernel(op, name="cudnn_convolution", supports=vendor.cudnn_is_faster)(vendor.convolution)
    kernel(
        ops.scaled_dot_product_attention,
        name="torch_attention",
        supports=vendor.fused_attention_is_faster,
    )(vendor.attention)
    kernel(ops.copy, name="torch_copy", dtypes=ALL_DTYPES, supports=vendor.has_a_rare_dtype)(
        vendor.copy
    )
