"""Activations on float32 tiles, and their slopes."""

import triton
import triton.language as tl

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")


def require_activation(name: str) -> None:
    if name not in ACTIVATIONS:
        raise ValueError(f"unknown activation {name!r}; choose from {', '.join(ACTIVATIONS)}")


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # The exponential form cancels near zero, where the series does not.
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315)))
    return tl.where(square < 0.04, series, 2.0 * tl.sigmoid(2.0 * x) - 1.0)


@triton.jit
def _gelu_gate(x: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit
def _gelu_tanh_gate(x: tl.tensor) -> tl.tensor:
    return tl.sigmoid(1.5957691216057308 * x * (1.0 + 0.044715 * x * x))


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "relu":
        y = tl.where(x < 0.0, 0.0, x)  # unlike tl.maximum, this keeps NaN
    elif NAME == "gelu":
        y = x * _gelu_gate(x)
    elif NAME == "gelu_tanh":
        y = x * _gelu_tanh_gate(x)
    elif NAME == "silu":
        y = x * tl.sigmoid(x)
    elif NAME == "sigmoid":
        y = tl.sigmoid(x)
    else:
        y = _tanh(x)
    return y


@triton.jit
def slope(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "relu":
        y = tl.where(x <= 0.0, 0.0, 1.0)
    elif NAME == "gelu":
        y = _gelu_gate(x) + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif NAME == "gelu_tanh":
        gate = _gelu_tanh_gate(x)
        y = gate + x * gate * (1.0 - gate) * 1.5957691216057308 * (1.0 + 0.134145 * x * x)
    elif NAME == "silu":
        gate = tl.sigmoid(x)
        y = gate * (1.0 + x * (1.0 - gate))
    elif NAME == "sigmoid":
        gate = tl.sigmoid(x)
        y = gate * (1.0 - gate)
    else:
        value = _tanh(x)
        y = 1.0 - value * value
    return y
