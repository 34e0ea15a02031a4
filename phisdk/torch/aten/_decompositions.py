"""The long tail, by PyTorch's own decompositions, and the composites that are not decomposed."""

from __future__ import annotations

from torch._decomp import get_decompositions

from phisdk.torch.aten._table import Lowering, Overload, overloads

KEEP_WHOLE = frozenset(
    overloads("linear layer_norm rms_norm scaled_dot_product_attention max_pool2d")
)

_DECOMPOSED = """
    isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor roll nan_to_num
    nll_loss_forward nll_loss_backward _softmax_backward_data _log_softmax_backward_data
    native_layer_norm_backward native_batch_norm_backward embedding_dense_backward
"""

DECOMPOSITIONS: dict[Overload, Lowering] = get_decompositions(overloads(_DECOMPOSED))
