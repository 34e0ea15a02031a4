"""The activation functions that the catalogue has an op for, or PyTorch no decomposition."""

from __future__ import annotations

from typing import Any

from phisdk import ops
from phisdk.core.tensor import Tensor
from phisdk.ops import scalar as s
from phisdk.ops._overflow import fitting_arithmetic
from phisdk.ops.scalar import Expr
from phisdk.torch.aten._arguments import floats_only
from phisdk.torch.aten._elementwise import elementwise
from phisdk.torch.aten._table import decline_unless, lowers

for _name in ("relu", "silu", "gelu", "leaky_relu"):
    lowers(_name)(getattr(ops, _name))


@lowers("softplus")
def softplus(x: Tensor, beta: Any = 1, threshold: Any = 20, out: Any = None) -> Tensor:
    return ops.softplus(x, *(fitting_arithmetic(n, x.dtype) for n in (beta, threshold)), out=out)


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


@elementwise("hardshrink_backward softshrink_backward")
def shrink_backward(grad: Expr, x: Expr, limit: Expr) -> Expr:
    return s.where(abs(x) <= limit, 0, grad)
