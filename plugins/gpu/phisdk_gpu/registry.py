"""Every kernel of the backend. For one op, the first that accepts a call runs it."""

from __future__ import annotations

from functools import partial
from typing import Any

from phisdk.plugin import ALL_DTYPES, ANY, FLOATS, INTEGERS, REALS, Arg, Backend, DataLayout, ops
from phisdk_gpu import attention, layers, products, replay, rows, sorting, training, vendor
from phisdk_gpu.binding import KERNEL_FLOATS
from phisdk_gpu.collectives import Collectives
from phisdk_gpu.generated import launch


def register(backend: Backend) -> None:
    _register_vendor(backend)
    _register_products(backend)
    _register_rows(backend)
    _register_layers(backend)
    _register_generated(backend)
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


def _register_products(backend: Backend) -> None:
    kernel = partial(backend.kernel, layout=DataLayout.ANY, dtypes=KERNEL_FLOATS, builds=True)
    kernel(ops.matmul, name="triton_matmul", dtypes=FLOATS, supports=products.fills_tiles)(
        products.MATMUL.build
    )
    kernel(ops.matmul, name="triton_generated", dtypes=(*FLOATS, *INTEGERS))(launch.build)
    kernel(ops.fused_matmul, name="triton_matmul", supports=products.gains_from_fusing)(
        products.FUSED_MATMUL.build
    )
    for op in (ops.conv2d, ops.conv_transpose2d):
        kernel(op, name="triton_conv2d", supports=products.images_fill_tiles)(products.CONV2D.build)
    kernel(ops.conv2d_weight_gradient, name="triton_conv2d_weight_gradient")(
        products.WEIGHT_GRADIENT.build
    )
    for op, name, family in (
        (ops.scaled_dot_product_attention, "triton_attention", attention.FORWARD),
        (ops.attention_backward, "triton_attention_backward", attention.BACKWARD),
    ):
        kernel(op, name=name, supports=attention.heads_suit_the_tiles)(family.build)
    kernel(
        ops.ragged_attention, name="triton_attention", supports=attention.ragged_heads_fit_a_tile
    )(attention.ragged)


def _any_dtypes(op: Any) -> dict[str, Arg]:
    """For a kernel that converts as it loads and stores."""
    return dict.fromkeys(["out", *(param.name for param in op.op.inputs)], Arg(dtype=ANY))


def _register_rows(backend: Backend) -> None:
    families = {
        rows.softmax: (ops.softmax, ops.log_softmax, ops.safe_softmax),
        rows.softmax_backward: (ops.softmax_backward, ops.log_softmax_backward),
        rows.norm: (ops.layer_norm, ops.native_layer_norm, ops.rms_norm),
        rows.norm_backward: (ops.norm_backward,),
    }
    for build, family in families.items():
        is_norm = build in (rows.norm, rows.norm_backward)
        for op in family:
            backend.kernel(
                op,
                name=f"triton_{build.__name__}",
                dtypes=KERNEL_FLOATS,
                layout=DataLayout.ANY,
                args=_any_dtypes(op),
                supports=rows.has_dense_rows if is_norm else rows.holds_kernel_floats,
                builds=True,
            )(build)


def _register_layers(backend: Backend) -> None:
    kernel = partial(backend.kernel, dtypes=KERNEL_FLOATS, builds=True)
    for op, build, supports in (
        (ops.rotary, layers.rotary, rows.holds_kernel_floats),
        (ops.gated, layers.gated, layers.has_long_runs),
        (ops.adamw_, training.adamw, training.can_be_flattened),
    ):
        name, args = f"triton_{build.__name__}", _any_dtypes(op)
        kernel(op, name=name, layout=DataLayout.ANY, args=args, supports=supports)(build)
    strided = {"logits": Arg(layout=ANY)}
    kernel(ops.cross_entropy_rows, name="triton_cross_entropy", args=strided)(
        training.cross_entropy
    )
    kernel(
        ops.cross_entropy_backward,
        name="triton_cross_entropy_backward",
        args=strided,
        supports=training.has_narrow_statistics,
    )(training.cross_entropy_backward)


def _register_generated(backend: Backend) -> None:
    name = "triton_generated"
    backend.formulas(name=name, dtypes=REALS, supports=launch.has_real_numbers)(launch.build)
    generated = partial(backend.kernel, name=name, dtypes=REALS, layout=DataLayout.ANY, builds=True)
    for op in (ops.gather, ops.index_select, ops.embedding, ops.cumsum, ops.cumprod):
        generated(op)(launch.build)
    generated(ops.scatter_, arg_for=launch.widen_for_atomics)(launch.build)
    backend.kernel(ops.argsort, name="triton_merge_sort", dtypes=REALS, builds=True)(
        sorting.argsort
    )
