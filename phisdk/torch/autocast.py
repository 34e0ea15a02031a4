"""Autocast, by the rules that PyTorch applies to accelerators."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from phisdk.torch import _private
from phisdk.torch._private import Overload
from phisdk.torch.arguments import map_tensors, tensors_in
from phisdk.torch.aten._table import overloads
from phisdk.torch.devices import TYPE
from phisdk.torch.schemas import signature

_LOWER_PRECISION = """
    _convolution _convolution.deprecated convolution conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input prelu addmm addmv addr addbmm baddbmm bmm mm mv
    matmul einsum linear linalg_vecdot chain_matmul linalg_multi_dot _thnn_fused_lstm_cell
    _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention
    _scaled_dot_product_flash_attention
"""
_FLOAT32 = """
    acos asin cosh sinh tan erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt softplus
    pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar layer_norm native_layer_norm rms_norm group_norm
    frobenius_norm.dim nuclear_norm nuclear_norm.dim norm.Scalar norm.ScalarOpt_dim renorm logsumexp
    cosine_similarity dist pdist cdist poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d
    hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
    multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
    binary_cross_entropy binary_cross_entropy_with_logits upsample_nearest1d upsample_nearest2d
    upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa
"""
_FLOAT32_UNLESS_ASKED = """
    sum sum.dim_IntList prod prod.dim_int cumsum cumprod softmax.int log_softmax.int
    linalg_vector_norm linalg_matrix_norm linalg_matrix_norm.str_ord
"""
_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add
"""


def _is_eligible(tensor: torch.Tensor) -> bool:
    narrow = tensor.is_floating_point() and tensor.dtype is not torch.float64
    return narrow and tensor.device.type == TYPE


def _cast(op: Overload, dtype: torch.dtype, args: Any, kwargs: Any) -> Any:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if _is_eligible(tensor) else tensor

    with _private.without_autocast():
        return op(*map_tensors(cast, args), **kwargs)


def _lower_precision(op: Overload, *args: Any, **kwargs: Any) -> Any:
    return _cast(op, torch.get_autocast_dtype(TYPE), args, kwargs)


def _float32(op: Overload, *args: Any, **kwargs: Any) -> Any:
    return _cast(op, torch.float32, args, kwargs)


def _float32_unless_asked(op: Overload, *args: Any, **kwargs: Any) -> Any:
    given = signature(op).bind(args, kwargs)
    if given.get("dtype") is None and _is_eligible(args[0]):
        kwargs["dtype"] = torch.float32
    with _private.without_autocast():
        return op(*args, **kwargs)


def _widest(op: Overload, *args: Any, **kwargs: Any) -> Any:
    lower = torch.get_autocast_dtype(TYPE)
    wider = any(t.dtype is not lower for t in tensors_in(args) if _is_eligible(t))
    return _cast(op, torch.float32 if wider else lower, args, kwargs)


_RULES = {
    _LOWER_PRECISION: _lower_precision,
    _FLOAT32: _float32,
    _FLOAT32_UNLESS_ASKED: _float32_unless_asked,
    _WIDEST: _widest,
}
KERNELS = {
    op: partial(rule, op)
    for names, rule in _RULES.items()
    for op in overloads(names)
    if _private.has_kernel(op, "AutocastCUDA")  # The lists differ a little between releases.
}
