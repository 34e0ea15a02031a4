"""The long tail, by PyTorch's own decompositions, and the composites that are not decomposed."""

from __future__ import annotations

import torch
from torch._decomp import get_decompositions

from phisdk.torch.aten._table import DECOMPOSITIONS, decomposes, overloads

KEEP_WHOLE = frozenset(
    overloads("linear matmul layer_norm rms_norm scaled_dot_product_attention")
    + overloads("max_pool1d max_pool2d max_pool3d")
)

# Each is built from ops that have a lowering or that stand earlier here, so none can loop.
_DECOMPOSED = """
    nan_to_num sinc logit logit_backward deg2rad rad2deg celu softshrink elu_backward
    _prelu_kernel_backward rrelu_with_noise_backward
    special_entr
    special_log_ndtr
    isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor
    roll rot90 pixel_shuffle pixel_unshuffle narrow_copy block_diag diag_embed
    _chunk_cat trace tril_indices triu_indices logspace _unsafe_masked_index
    _unsafe_masked_index_put_accumulate
    addr linalg_cross _addmm_activation dist renorm _euclidean_dist _weight_norm_interface
    mse_loss mse_loss_backward huber_loss huber_loss_backward smooth_l1_loss
    smooth_l1_loss_backward soft_margin_loss soft_margin_loss_backward binary_cross_entropy
    binary_cross_entropy_backward binary_cross_entropy_with_logits
    affine_grid_generator batch_norm_backward
"""

DECOMPOSITIONS.update(get_decompositions(overloads(_DECOMPOSED)))
decomposes("_weight_norm_interface_backward")(torch.ops.aten._weight_norm_differentiable_backward)
