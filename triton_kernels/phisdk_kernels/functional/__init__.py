"""The kernels as differentiable functions of torch tensors. CPU tensors are interpreted."""

from .products import linear, matmul
from .rowwise import layer_norm, log_softmax, rms_norm, softmax

__all__ = ["layer_norm", "linear", "log_softmax", "matmul", "rms_norm", "softmax"]
