"""Resampling along one dimension, where each result is a weighted sum of a few source elements."""

from __future__ import annotations

from typing import Any, NamedTuple

from phisdk.core.dtype import DataType
from phisdk.core.tensor import Tensor
from phisdk.ops import scalar as s
from phisdk.ops.creation import iota, zeros
from phisdk.ops.fusion import fused
from phisdk.ops.indexing import index_add_, index_select
from phisdk.ops.scalar import Expr


def _weighted(x: Expr, weight: Expr) -> Expr:
    # An unused tap must not bring in an infinity.
    return s.where(weight.eq(0), 0, x * weight)


def _weighted_sum(x: Expr, weight: Expr) -> Expr:
    return s.sum(_weighted(x, weight))


class Taps(NamedTuple):
    """Source positions and their weights, both (results, taps); or positions alone, one each."""

    dim: int
    positions: Tensor
    weights: Tensor | None = None

    def _spread(self, rank: int) -> Tensor:
        assert self.weights is not None
        return self.weights.reshape(*self.weights.shape, *(1,) * (rank - 1 - self.dim))

    def gathered(self, x: Tensor) -> Tensor:
        """`x`, with the shape of `positions` in place of `dim`."""
        taken = index_select(x, self.dim, self.positions.reshape(-1))
        return taken.view(*x.shape[: self.dim], *self.positions.shape, *x.shape[self.dim + 1 :])

    def apply(self, x: Tensor) -> Tensor:
        """With weights, the result is never a narrow float."""
        if self.dim > 1 and not x.is_contiguous and (last := x.movedim(1, -1)).is_contiguous:
            # Channels-last: each tap is then a copy of a whole pixel.
            return self._replace(dim=self.dim - 1).apply(last).movedim(-1, 1)
        if self.weights is None:
            return self.gathered(x)
        taps = self.dim + 1
        return fused(_weighted_sum, self.gathered(x), self._spread(x.ndim), axes=(taps,)).squeeze(
            taps
        )

    def adjoint(self, grad: Tensor, length: int) -> Tensor:
        """The gradient of a source of this `length`. It is never a narrow float."""
        dim, shape = self.dim, grad.shape
        if self.weights is not None:
            grad = fused(_weighted, grad.unsqueeze(dim + 1), self._spread(grad.ndim))
            grad = grad.flatten(dim, dim + 1)
        out = zeros((*shape[:dim], length, *shape[dim + 1 :]), grad.dtype.compute, grad.place)
        return index_add_(out, dim, self.positions.reshape(-1), grad.astype(out.dtype))


def grid(results: int, taps: int, place: Any) -> tuple[Tensor, Tensor]:
    """Counters that broadcast to (results, taps)."""
    return iota(results, place)[:, None], iota(taps, place)


def _adaptive(result: Expr, tap: Expr, length: Expr, count: Expr, like: Expr) -> tuple[Expr, Expr]:
    start = s.trunc_divide(result * length, count)
    end = s.trunc_divide((result + 1) * length + count - 1, count)
    weight = s.where(start + tap < end, 1 / (end - start).to(like.dtype), 0)
    return s.minimum(start + tap, end - 1), weight


def adaptive_taps(dim: int, length: int, count: int, dtype: DataType, place: Any) -> Taps:
    """Means over `count` windows that cover `length`. A short window repeats its last position."""
    widest = length // count + 2 * (length % count > 0)
    like = zeros((), dtype.compute, place)
    return Taps(dim, *fused(_adaptive, *grid(count, widest, place), length, count, like, outputs=2))
