"""Losses and distances."""

from __future__ import annotations

from typing import Any

from phisdk import ops
from phisdk.core.dtype import DataType
from phisdk.core.shapes import broadcast_shapes
from phisdk.core.tensor import Tensor
from phisdk.ops import scalar as s
from phisdk.ops._declare import require
from phisdk.ops.scalar import Expr
from phisdk.torch.aten._arguments import finished, floats_only, same_dtype, widened
from phisdk.torch.aten._table import lowers

_NONE, _MEAN, _SUM = range(3)


def _picks(x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> tuple[Tensor, ...]:
    """Each target's class, which targets count, and how much. Classes lie along dimension 1."""
    floats_only(x)
    same_dtype(x, weight)
    wanted = (DataType.int64, DataType.uint8)
    require(target.dtype in wanted, f"expected an int64 or uint8 target, not {target.dtype}")
    rows = x if x.ndim > 1 else x[None]
    shape = (len(rows), *rows.shape[2:])
    fits = target.shape == shape or (x.ndim == 1 and not target.ndim)
    require(
        fits and x.ndim in (1, 2, 4), f"size mismatch: input {x.shape} and target {target.shape}"
    )
    require(
        weight is None or (weight.numel == rows.shape[1] and weight.ndim <= 1),
        "expected a weight for every class",
    )
    target = target.astype(DataType.int64).reshape(shape).unsqueeze(1)
    counted = target != ignored
    classes = ops.where(counted, target, 0)
    if weight is None:
        return rows, classes, counted, counted.astype(x.dtype.compute)
    shares = ops.embedding(classes, widened(weight).reshape(-1, 1))[..., 0]
    return rows, classes, counted, ops.where(counted, shares, 0)


def _loss(counted: Expr, x: Expr, share: Expr) -> Expr:
    return s.where(counted, -x * share, 0)


@lowers("nll_loss_forward nll_loss2d_forward")
def nll_loss(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
    rows, classes, counted, shares = _picks(x, target, weight, ignored)
    losses = ops.fused(_loss, counted, ops.gather(rows, 1, classes), shares)
    if reduction == _NONE and x.ndim > 1:
        return finished(losses.squeeze(1), x.dtype), ops.zeros((), x.dtype, x.place)
    total, count = ops.sum(losses), ops.sum(shares)
    return (total / count if reduction == _MEAN else total).astype(x.dtype), count.astype(x.dtype)


@lowers("nll_loss_backward nll_loss2d_backward")
def nll_loss_backward(grad: Tensor, x: Tensor, target: Tensor, *saved: Any) -> Tensor:
    weight, reduction, ignored, _ = saved
    rows, classes, counted, shares = _picks(x, target, weight, ignored)
    grad = grad.reshape(shares.shape) if reduction == _NONE else grad.reshape(())
    # The saved count may have overflowed a narrow float.
    grad = widened(grad) / ops.sum(shares) if reduction == _MEAN else grad
    source = ops.fused(_loss, counted, grad, shares).astype(x.dtype)
    return ops.scatter_(ops.zeros(rows.shape, x.dtype, x.place), 1, classes, source).view(x.shape)


def _differences(a: Tensor, b: Tensor) -> Tensor:
    floats_only(a)
    same_dtype(a, b)
    fits = min(a.ndim, b.ndim) >= 2 and a.shape[-1] == b.shape[-1]
    require(fits, f"{a.meta} and {b.meta} are not rows of one length")
    return widened(a).unsqueeze(-2) - b.unsqueeze(-3)


@lowers("_cdist_forward")
def cdist(a: Tensor, b: Tensor, order: float, mode: int | None = None) -> Tensor:
    require(order >= 0, "cdist only supports non-negative p values")
    gaps = _differences(a, b)
    norms = ops.vector_norm(gaps, order, -1) if a.shape[-1] else ops.sum(gaps, -1)
    return finished(norms, a.dtype)


def _slope(grad: Expr, gap: Expr, norm: Expr, order: Expr) -> Expr:
    sign = (gap > 0).to(gap.dtype) - (gap < 0).to(gap.dtype)
    steep = s.where(abs(gap) >= norm, 1, s.pow(abs(gap) / norm, order - 1))
    return s.sum(s.where(gap.eq(0) | order.to(gap.dtype).eq(0), 0, grad * sign * steep))


@lowers("_cdist_backward")
def cdist_backward(grad: Tensor, a: Tensor, b: Tensor, order: float, norms: Tensor) -> Tensor:
    gaps = _differences(a, b)
    # The saved norms may have been rounded to a narrow float.
    norms = ops.vector_norm(gaps, order, -1, True) if a.shape[-1] else norms[..., None]
    slopes = ops.fused(_slope, grad[..., None], gaps, norms, order, axes=(-2,))
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return finished(slopes.reshape(*batch, *a.shape[-2:]), a.dtype)


def _pair_positions(x: Tensor) -> Tensor:
    """Where each pair of distinct rows lies in the flattened table of all pairs."""
    rows = len(x)
    count, row = rows * (rows - 1) // 2, ops.iota(max(rows - 2, 0), x.place)
    # Each new row skips the diagonal and what lies left of it.
    steps, starts = ops.ones(count, DataType.int64, x.place), ops.cumsum(rows - 1 - row, 0)
    return ops.cumsum(ops.scatter_(steps, 0, starts, row + 3), 0)


@lowers("_pdist_forward")
def pdist(x: Tensor, order: float = 2) -> Tensor:
    return ops.index_select(cdist(x, x, order).reshape(-1), 0, _pair_positions(x))


@lowers("_pdist_backward")
def pdist_backward(grad: Tensor, x: Tensor, order: float, _: Tensor) -> Tensor:
    table = ops.zeros(len(x) ** 2, x.dtype, x.place)
    table = ops.scatter_(table, 0, _pair_positions(x), grad).view(len(x), len(x))
    return cdist_backward(table + table.mT, x, x, order, table)
