"""Every kernel of the backend. For one op, the first that accepts a call runs it."""

from __future__ import annotations

from functools import partial

from phisdk.plugin import ANY, FLOATS, INTEGERS, Arg, Backend, DataLayout, ops
from phisdk_gpu import products, rows, sorting, vendor
from phisdk_gpu.collectives import Collectives
from phisdk_gpu.generated import launch
from phisdk_gpu.rows import KERNEL_FLOATS


def register(backend: Backend) -> None:
    _register_products(backend)
    _register_rows(backend)
    _register_generated(backend)
    backend.collectives(Collectives)


def _register_products(backend: Backend) -> None:
    library = partial(backend.kernel, layout=DataLayout.ANY, dtypes=KERNEL_FLOATS)
    ours = partial(library, builds=True)
    attention = ops.scaled_dot_product_attention
    library(ops.matmul, name="cublas_matmul", dtypes=FLOATS, supports=vendor.cublas_is_faster)(
        vendor.matmul
    )
    ours(ops.matmul, name="triton_matmul", dtypes=(*FLOATS, *INTEGERS))(products.matmul)
    library(ops.conv2d, name="cudnn_conv2d", supports=vendor.cudnn_is_faster)(vendor.conv2d)
    ours(ops.conv2d, name="triton_conv2d")(products.conv2d)
    library(attention, name="torch_attention", supports=vendor.fused_attention_is_faster)(
        vendor.attention
    )
    ours(attention, name="triton_attention", supports=products.heads_fit_a_tile)(products.attention)


def _register_rows(backend: Backend) -> None:
    for op, supports, build in (
        (ops.softmax, rows.holds_kernel_floats, rows.softmax),
        (ops.log_softmax, rows.holds_kernel_floats, rows.softmax),
        (ops.layer_norm, rows.has_dense_rows, rows.norm),
        (ops.native_layer_norm, rows.has_dense_rows, rows.norm),
        (ops.rms_norm, rows.has_dense_rows, rows.norm),
    ):
        names = ["out", *(param.name for param in op.op.inputs)]
        backend.kernel(
            op,
            name=f"triton_{build.__name__}",
            dtypes=KERNEL_FLOATS,
            layout=DataLayout.ANY,
            args=dict.fromkeys(names, Arg(dtype=ANY)),
            supports=supports,
            builds=True,
        )(build)


def _register_generated(backend: Backend) -> None:
    backend.formulas(name="triton_generated", supports=launch.has_real_numbers)(launch.build)
    generated = partial(backend.kernel, name="triton_generated", layout=DataLayout.ANY, builds=True)
    for op in (ops.gather, ops.index_select, ops.embedding, ops.cumsum, ops.cumprod):
        generated(op)(launch.build)
    generated(ops.scatter_, arg_for=launch.widen_for_atomics)(launch.build)
    backend.kernel(ops.argsort, name="triton_merge_sort", builds=True)(sorting.argsort)
