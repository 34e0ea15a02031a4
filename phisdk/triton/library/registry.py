"""Every written kernel, for a backend with its own Triton."""

from __future__ import annotations

from functools import partial
from typing import Any

from phisdk import ops
from phisdk.core.dtype import FLOATS
from phisdk.core.layout import DataLayout
from phisdk.dispatch.backend import Backend
from phisdk.dispatch.kernel import ANY, Arg
from phisdk.triton.library import (
    KERNEL_FLOATS,
    attention,
    layers,
    products,
    register_heavy_kernels,
    rows,
    training,
)


def register_all_kernels(backend: Backend) -> None:
    register_heavy_kernels(backend)
    _register_products(backend)
    _register_rows(backend)
    _register_layers(backend)


def _register_products(backend: Backend) -> None:
    kernel = partial(backend.kernel, layout=DataLayout.ANY, dtypes=KERNEL_FLOATS, builds=True)
    kernel(ops.matmul, name="triton_matmul", dtypes=FLOATS, supports=products.fills_tiles)(
        products.MATMUL.build
    )
    kernel(ops.fused_matmul, name="triton_matmul", supports=products.gains_from_fusing)(
        products.FUSED_MATMUL.build
    )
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
