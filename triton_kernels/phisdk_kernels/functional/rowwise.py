"""Softmax and the norms."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..norm import plan_norm, plan_norm_backward
from ..softmax import plan_softmax, plan_softmax_backward
from ._running import dense, run, tracked


def _softmax(x: Tensor, dim: int, log: bool) -> Tensor:
    out = torch.empty_like(x)
    run(plan_softmax, out, x, dim=dim, log=log)
    return out


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, log: bool) -> Tensor:
        out = _softmax(x, dim, log)
        ctx.save_for_backward(out)
        ctx.options = {"dim": dim, "log": log}
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (out,) = ctx.saved_tensors
        dx = torch.empty_like(out)
        run(plan_softmax_backward, dx, dy, out, **ctx.options)
        return dx, None, None


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    return (_Softmax.apply if tracked(x) else _softmax)(x, dim, False)


def log_softmax(x: Tensor, dim: int = -1) -> Tensor:
    return (_Softmax.apply if tracked(x) else _softmax)(x, dim, True)


def _normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    options: dict[str, Any],
    mean: Tensor | None = None,
    rstd: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    out = x.new_empty(x.shape)
    summed = (
        None if residual is None else x.new_empty(x.shape, dtype=torch.result_type(x, residual))
    )
    run(plan_norm, out, x, weight, bias, residual, summed, mean, rstd, **options)
    return out, summed


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        options: dict[str, Any],
    ) -> tuple[Tensor, Tensor | None]:
        rstd = x.new_empty(x.shape[: -options["axes"]], dtype=torch.float32)
        mean = torch.empty_like(rstd) if options["center"] else None
        out, summed = _normalize(x, weight, bias, residual, options, mean, rstd)
        ctx.save_for_backward(x if summed is None else summed, weight, bias, mean, rstd)
        ctx.set_materialize_grads(False)
        ctx.axes = options["axes"]
        return out, summed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor | None, dsummed: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, bias, mean, rstd = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, needs_residual, _ = ctx.needs_input_grad
        dx, dweight, dbias = dsummed, None, None
        if dy is not None:
            dx = x.new_empty(x.shape) if needs_x or needs_residual else None
            dweight = torch.empty_like(weight) if needs_weight else None
            dbias = torch.empty_like(bias) if needs_bias else None
            if ctx.axes > 1:
                dy, dsummed = dy.contiguous(), dense(dsummed)
            tensors = dx, dweight, dbias, dy, x, weight, mean, rstd, dsummed
            run(plan_norm_backward, *tensors, axes=ctx.axes)
        return dx if needs_x else None, dweight, dbias, dx if needs_residual else None, None


def _norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, **options: Any
) -> Any:
    parameters = [parameter for parameter in (weight, bias) if parameter is not None]
    axes = parameters[0].ndim if parameters else 1
    if any(parameter.shape != x.shape[-axes:] for parameter in parameters):
        shapes = [tuple(parameter.shape) for parameter in parameters]
        raise ValueError(f"parameters of shapes {shapes} do not end the shape {tuple(x.shape)}")
    if axes > 1:
        x, residual = x.contiguous(), dense(residual)
    function = _Norm.apply if tracked(x, weight, bias, residual) else _normalize
    out, summed = function(x, dense(weight), dense(bias), residual, {**options, "axes": axes})
    return out if residual is None else (out, summed)


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    residual: Tensor | None = None,
) -> Any:
    """Over the axes of `weight`, or else the last. With `residual`, it normalises `x + residual`
    and returns that sum as a second result."""
    return _norm(x, weight, bias, residual, eps=eps, center=True)


def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, residual: Tensor | None = None
) -> Any:
    """As `layer_norm`, without the mean and the bias."""
    return _norm(x, weight, None, residual, eps=eps, center=False)
