"""The ops that run as PyTorch's own decompositions, and the composites that are not decomposed.

A decomposition seldom checks what the CPU's kernel checks, so those checks stand here.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

from phisdk.ops._overflow import fitting
from phisdk.torch.aten._arguments import data_type
from phisdk.torch.aten._table import DECOMPOSITIONS, FUSED, decomposes, overloads, refuse_unless

aten = torch.ops.aten

KEEP_WHOLE = frozenset(
    overloads("linear matmul layer_norm rms_norm scaled_dot_product_attention")
    + overloads("max_pool1d max_pool2d max_pool3d")
)


def _composite(names: str, *checks: Callable[..., None], fused: bool = True) -> None:
    """Each check is given the call's arguments first."""
    for op, decomposition in get_decompositions(overloads(names)).items():
        DECOMPOSITIONS[op] = partial(_checked, checks, decomposition)
        if fused:
            FUSED.add(op)


def _checked(checks: Any, decomposition: Any, *args: Any, **options: Any) -> Any:
    for check in checks:
        check(*args, **options)
    return decomposition(*args, **options)


def _dtypes(args: tuple[Any, ...]) -> set[torch.dtype]:
    return {x.dtype for x in args if isinstance(x, Tensor)}


def _floats(*args: Any, **options: Any) -> None:
    dtypes = _dtypes(args)
    real = not any(dtype.is_complex for dtype in dtypes)
    refuse_unless(real and any(dtype.is_floating_point for dtype in dtypes), "it takes floats")


def _inexact(x: Tensor, *args: Any, **options: Any) -> None:
    refuse_unless(x.is_floating_point() or x.is_complex(), "it takes floats")


def _real(*args: Any, **options: Any) -> None:
    refuse_unless(not any(dtype.is_complex for dtype in _dtypes(args)), "an input is complex")


def _not_bool(*args: Any, **options: Any) -> None:
    refuse_unless(torch.bool not in _dtypes(args), "an input is bool")


def _one_dtype(*args: Any, **options: Any) -> None:
    refuse_unless(len(_dtypes(args)) == 1, "the inputs differ in dtype")


def _numbers_fit(x: Tensor, *args: Any, **options: Any) -> None:
    for value in (*args, *options.values()):
        fitting(value, data_type(x.dtype).compute)


def _stores_value(x: Tensor, limit: Any, value: Any) -> None:
    fitting(value, data_type(x.dtype))


def _fits_first(x: Tensor, *args: Any, **options: Any) -> None:
    """The CPU's kernel works in place on a result with the shape of `x`."""
    shapes = [other.shape for other in args if isinstance(other, Tensor)]
    refuse_unless(torch.broadcast_shapes(x.shape, *shapes) == x.shape, "an input is too large")


def _probabilities(x: Tensor, target: Tensor, *rest: Any) -> None:
    inside = (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)
    message = "binary_cross_entropy: all elements of input and target should be between 0 and 1"
    aten._assert_async.msg(inside.all(), message)


def _known_approximation(grad: Tensor, x: Tensor, *, approximate: str = "none") -> None:
    refuse_unless(approximate in ("none", "tanh"), "approximate is none or tanh")


def _invertible_slope(grad: Tensor, x: Tensor, slope: Any, x_is_result: bool) -> None:
    refuse_unless(not x_is_result or slope >= 0, "an in-place leaky ReLU has a negative slope")


def _smooth_beta(x: Tensor, target: Tensor, reduction: int = 1, beta: float = 1.0) -> None:
    refuse_unless(beta >= 0, "beta is negative")


def _halves(x: Tensor, dim: int = -1) -> None:
    refuse_unless(x.ndim, "the input has no dimension to halve")


def _shuffles(x: Tensor, factor: int) -> None:
    divides = x.ndim >= 3 and factor > 0 and x.shape[-3] % factor**2 == 0
    refuse_unless(divides, "the factor does not divide the channels")


def _unshuffles(x: Tensor, factor: int) -> None:
    divides = x.ndim >= 3 and factor > 0 and not (x.shape[-2] % factor or x.shape[-1] % factor)
    refuse_unless(divides, "the factor does not divide the image")


def _real_steps(start: Any, end: Any, steps: int, base: float = 10.0, **options: Any) -> None:
    dtype = options.get("dtype") or torch.get_default_dtype()
    is_real = not isinstance(start, complex) and not isinstance(end, complex)
    refuse_unless(dtype is not torch.bool and (is_real or dtype.is_complex), f"it makes no {dtype}")


# Each is built from ops that have a lowering or that stand earlier here, so none can loop.
_composite("""
    nan_to_num sinc logit logit_backward deg2rad rad2deg special_entr special_log_ndtr sgn
    isposinf isneginf roll rot90 narrow_copy diag_embed _addmm_activation dist renorm
    _euclidean_dist _weight_norm_interface affine_grid_generator elu_backward
    _prelu_kernel_backward rrelu_with_noise_backward mse_loss_backward huber_loss_backward
    smooth_l1_loss_backward soft_margin_loss_backward binary_cross_entropy_backward
    native_dropout_backward native_batch_norm_backward batch_norm_backward
""")
# A trace takes at least one tensor, and no list of them.
_composite("block_diag _chunk_cat tril_indices triu_indices", fused=False)
_composite("_unsafe_masked_index _unsafe_masked_index_put_accumulate", fused=False)
_composite("hardsigmoid hardswish mish frac logaddexp2 mse_loss glu_backward", _floats)
_composite("hardsigmoid_backward hardswish_backward mish_backward log_sigmoid_backward", _floats)
_composite("hardtanh_backward softplus_backward logaddexp", _floats)
_composite("hardshrink softshrink celu", _floats, _numbers_fit)
_composite("sigmoid_backward tanh_backward silu_backward", _inexact)
_composite("glu", _floats, _halves)
_composite("gelu_backward", _floats, _known_approximation)
_composite("leaky_relu_backward", _floats, _invertible_slope)
_composite("_prelu_kernel", _floats, _one_dtype)
_composite("threshold", _real, _not_bool, _numbers_fit, _stores_value)
_composite("threshold_backward", _real, _not_bool)
_composite("xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other special_xlog1py", _real)
_composite("heaviside", _real, _one_dtype)
_composite("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor trace", _not_bool)
_composite("linalg_cross", _not_bool, _one_dtype)
_composite("addr", _numbers_fit)
_composite("pixel_shuffle", _shuffles)
_composite("pixel_unshuffle", _unshuffles)
_composite("logspace", _real_steps, fused=False)
_composite("huber_loss", _inexact, _real)
_composite("smooth_l1_loss", _floats, _smooth_beta)
_composite("soft_margin_loss binary_cross_entropy_with_logits", _inexact, _real, _fits_first)
_composite("binary_cross_entropy", _floats, _one_dtype, _fits_first, _probabilities)

_composite("log_sigmoid_forward", _floats)
_log_sigmoid = DECOMPOSITIONS[aten.log_sigmoid_forward.default]
decomposes("log_sigmoid_forward")(lambda x: tuple(t.contiguous() for t in _log_sigmoid(x)))
decomposes("_weight_norm_interface_backward")(aten._weight_norm_differentiable_backward)
