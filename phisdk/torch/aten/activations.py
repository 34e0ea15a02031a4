"""Activation functions and their gradients."""

from __future__ import annotations

import math
from typing import Any

from phisdk import ops
from phisdk.core.shapes import wrap_dim
from phisdk.core.tensor import Tensor
from phisdk.ops import scalar as s
from phisdk.ops._declare import REAL_NUMERIC, require
from phisdk.ops._overflow import fitting
from phisdk.ops.scalar import Expr
from phisdk.torch.aten._arguments import floats_only
from phisdk.torch.aten._elementwise import elementwise
from phisdk.torch.aten._table import decline_unless, lowers

for _name in ("relu", "silu", "gelu", "leaky_relu", "softplus"):
    lowers(_name)(getattr(ops, _name))


@elementwise()
def _scaled_elu(x: Expr, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Expr:
    return s.where(x > 0, x, alpha * s.expm1(x * input_scale)) * scale


@lowers("elu")
def elu(x: Tensor, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1, out: Any = None) -> Tensor:
    if scale == input_scale == 1:
        return ops.elu(x, alpha, out=out)
    return _scaled_elu(x, alpha, scale, input_scale, out=out)


@lowers("hardtanh")
def hardtanh(x: Tensor, low: Any = -1, high: Any = 1, out: Any = None) -> Tensor:
    if x.dtype.is_integer:
        low, high = int(low), int(high)
        decline_unless(x.dtype.limits[0] <= low <= high <= x.dtype.limits[1], "a bound is too wide")
    else:
        floats_only(x)
    return ops.clamp(x, low, high, out=out)


@elementwise(kinds=REAL_NUMERIC)
def _threshold(x: Expr, limit: Any = 0, value: Any = 0) -> Expr:
    return s.where(x <= limit, value, x)


@lowers("threshold")
def threshold(x: Tensor, limit: Any, value: Any, out: Any = None) -> Tensor:
    return _threshold(x, limit, fitting(value, x.dtype), out=out)


def _ramp(x: Expr) -> Expr:
    return s.minimum(s.maximum(x + 3, 0), 6) / 6


elementwise("hardsigmoid")(_ramp)


@elementwise("hardswish")
def hardswish(x: Expr) -> Expr:
    return x * _ramp(x)


@elementwise("mish")
def mish(x: Expr) -> Expr:
    return x * s.tanh(s.log1p(s.exp(x)))


def _log_sigmoid(x: Expr) -> tuple[Expr, Expr]:
    small = s.exp(-abs(x))
    return (s.minimum(x, 0) - s.log1p(small)).to(x.dtype), small.to(x.dtype)


@lowers("log_sigmoid_forward")
def log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    floats_only(x)
    return ops.fused(_log_sigmoid, x.contiguous(), outputs=2)


@elementwise("log_sigmoid_backward")
def log_sigmoid_backward(grad: Expr, x: Expr, saved: Expr) -> Expr:
    return grad * s.sigmoid(-x)


@elementwise("hardshrink")
def hardshrink(x: Expr, limit: Any = 0.5) -> Expr:
    return s.where(abs(x) <= limit, 0, x)


@elementwise("_prelu_kernel")
def prelu(x: Expr, weight: Expr) -> Expr:
    return s.where(x > 0, x, x * weight)


@elementwise()
def _gated(x: Expr, gate: Expr) -> Expr:
    return x * s.sigmoid(gate)


def _halves(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    require(x.ndim, "glu does not support 0-dimensional tensors")
    half, odd = divmod(x.shape[wrap_dim(dim, x.ndim)], 2)
    require(not odd, f"Halving dimension must be even, but dimension {dim} of {x.shape} is not")
    return x.narrow(dim, 0, half), x.narrow(dim, half, half)


@lowers("glu")
def glu(x: Tensor, dim: int = -1) -> Tensor:
    return _gated(*_halves(x, dim))


@elementwise()
def _gate_backward(grad: Expr, x: Expr, gate: Expr) -> Expr:
    return grad * x * s.sigmoid(gate) * (1 - s.sigmoid(gate))


@lowers("glu_backward")
def glu_backward(grad: Tensor, x: Tensor, dim: int) -> Tensor:
    value, gate = _halves(x, dim)
    return ops.cat([_gated(grad, gate), _gate_backward(grad, value, gate)], dim).contiguous()


@elementwise("threshold_backward", REAL_NUMERIC)
def threshold_backward(grad: Expr, x: Expr, limit: Any = 0) -> Expr:
    return s.where(x <= limit, 0, grad)


@elementwise("sigmoid_backward")
def sigmoid_backward(grad: Expr, y: Expr) -> Expr:
    return grad * (1 - y) * y


@elementwise("tanh_backward")
def tanh_backward(grad: Expr, y: Expr) -> Expr:
    return grad * (1 - y * y)


@elementwise("silu_backward")
def silu_backward(grad: Expr, x: Expr) -> Expr:
    return grad * s.sigmoid(x) * (1 + x * (1 - s.sigmoid(x)))


@elementwise("mish_backward")
def mish_backward(grad: Expr, x: Expr) -> Expr:
    gate = s.tanh(s.log1p(s.exp(x)))
    return grad * (gate + x * s.sigmoid(x) * (1 - gate * gate))


@elementwise()
def _exact_gelu_backward(grad: Expr, x: Expr) -> Expr:
    density = s.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    return grad * (0.5 * (1 + s.erf(x * math.sqrt(0.5))) + x * density)


@elementwise()
def _tanh_gelu_backward(grad: Expr, x: Expr) -> Expr:
    slope, bend = math.sqrt(2 / math.pi), 0.044715
    gate = s.tanh(slope * (x + bend * x * x * x))
    return grad * 0.5 * (1 + gate + x * (1 - gate * gate) * slope * (1 + 3 * bend * x * x))


@lowers("gelu_backward")
def gelu_backward(grad: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    require(approximate in ("none", "tanh"), f"approximate is none or tanh, not {approximate!r}")
    return (_tanh_gelu_backward if approximate == "tanh" else _exact_gelu_backward)(grad, x)


@elementwise()
def _sloped(grad: Expr, x: Expr, slope: Expr) -> Expr:
    return s.where(x > 0, grad, grad * slope)


@lowers("leaky_relu_backward")
def leaky_relu_backward(grad: Tensor, x: Tensor, slope: Any, x_is_result: bool) -> Tensor:
    require(not x_is_result or slope >= 0, "an in-place leaky ReLU needs a non-negative slope")
    return _sloped(grad, x, slope)


@elementwise("hardtanh_backward")
def hardtanh_backward(grad: Expr, x: Expr, low: Expr, high: Expr) -> Expr:
    return s.where((x <= low) | (x >= high), 0, grad)


@elementwise("hardshrink_backward softshrink_backward")
def shrink_backward(grad: Expr, x: Expr, limit: Expr) -> Expr:
    return s.where(abs(x) <= limit, 0, grad)


@elementwise("softplus_backward")
def softplus_backward(grad: Expr, x: Expr, beta: Expr, limit: Expr) -> Expr:
    return s.where(x * beta > limit, grad, grad * s.sigmoid(x * beta))


@elementwise("hardsigmoid_backward")
def hardsigmoid_backward(grad: Expr, x: Expr) -> Expr:
    return s.where(abs(x) < 3, grad / 6, 0)


@elementwise("hardswish_backward")
def hardswish_backward(grad: Expr, x: Expr) -> Expr:
    return s.where(x <= -3, 0, s.where(x < 3, grad * (x / 3 + 0.5), grad))
