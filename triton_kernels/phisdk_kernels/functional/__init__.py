"""The kernels as differentiable functions of torch tensors. CPU tensors are interpreted."""

from .attending import attention, ragged_attention, rotary
from .convolving import conv2d
from .gating import gated
from .products import linear, matmul
from .rowwise import layer_norm, log_softmax, rms_norm, softmax
from .training import adamw, cross_entropy

__all__ = [
    "adamw",
    "attention",
    "conv2d",
    "cross_entropy",
    "gated",
    "layer_norm",
    "linear",
    "log_softmax",
    "matmul",
    "ragged_attention",
    "rms_norm",
    "rotary",
    "softmax",
]
