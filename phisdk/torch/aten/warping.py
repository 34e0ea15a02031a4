"""Sampling an image or a volume at the points of a grid, with the backward pass."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from phisdk import ops
from phisdk.core.dtype import DataType
from phisdk.core.tensor import Tensor
from phisdk.ops import scalar as s
from phisdk.ops._declare import require
from phisdk.ops.scalar import Expr
from phisdk.torch.aten._arguments import finished, floats_only, same_dtype, widened
from phisdk.torch.aten._table import decline_unless, lowers
from phisdk.torch.aten.resampling import clamped, cubic

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_TAPS = {_LINEAR: 2, _NEAREST: 1, _CUBIC: 4}


@dataclass(frozen=True)
class _Axis:
    """The body of a `fused` op that gives each tap along one axis a position, weight and slope."""

    mode: int
    padding: int
    align_corners: bool

    def __call__(self, coordinate: Expr, tap: Expr, length: Expr) -> tuple[Expr, ...]:
        length, tap = length.to(coordinate.dtype), tap.to(coordinate.dtype)
        scale = (length - self.align_corners) / 2
        source = (coordinate + 1) * scale - (0 if self.align_corners else 0.5)
        if self.mode == _CUBIC:
            position = s.floor(source) - 1 + tap
            gap = source - position
            weight, slope = cubic(abs(gap), -0.75), _cubic_slope(gap, -0.75)
            position = self._padded(position, length)[0]
        else:
            source, direction = self._padded(source, length)
            scale = scale * direction
            if self.mode == _NEAREST:
                position, weight, slope = s.round(source) + tap, tap + 1, tap
            else:
                position, ahead = s.floor(source) + tap, source - s.floor(source)
                weight, slope = s.where(tap.eq(0), 1 - ahead, ahead), 2 * tap - 1
        inside = (position >= 0) & (position < length)
        position = clamped(s.where(inside, position, 0), length.to(DataType.int64))
        # A point that is not finite gives NaN, as on PyTorch's CPU.
        return position, weight * inside.to(weight.dtype), s.where(inside, slope * scale, 0)

    def _padded(self, source: Expr, length: Expr) -> tuple[Expr, Any]:
        """Where `source` lands after the padding rule, and the derivative of that."""
        if self.padding == _ZEROS:
            return source, 1
        direction: Any = 1
        if self.padding == _REFLECTION:
            low, span = 0 if self.align_corners else -0.5, length - self.align_corners
            rest = s.fmod(abs(source - low), 2 * span)
            direction = s.where((source < low) ^ (rest > span), -1, 1)
            source = s.where(span.eq(0), 0, s.minimum(rest, 2 * span - rest) + low)
        within = (source > 0) & (source < length - 1)
        return s.where(source > 0, s.minimum(source, length - 1), 0), s.where(within, direction, 0)


def _cubic_slope(gap: Expr, a: float) -> Expr:
    size = abs(gap)
    near, far = (3 * (a + 2) * size - 2 * (a + 3)) * size, (3 * a * size - 10 * a) * size + 8 * a
    return s.where(size < 1, near, far) * s.where(gap < 0, -1, 1)


class _Taps:
    """The taps of every point, as (batch, 1, point, tap) tensors. Axes are in the grid's order."""

    def __init__(self, x: Tensor, grid: Tensor, *options: Any) -> None:
        floats_only(x)
        same_dtype(x, grid)
        rank, axis = x.ndim - 2, _Axis(*options)
        fits = grid.ndim == x.ndim and grid.shape[-1] == rank and len(grid) == len(x)
        require(fits and all(x.shape[2:]), f"a grid of {grid.meta} cannot sample {x.meta}")
        known = axis.mode in _TAPS and axis.padding in range(3)
        decline_unless(known and (axis.mode != _CUBIC or rank == 2), "the mode is unknown")
        points, count = math.prod(grid.shape[1:-1]), _TAPS[axis.mode]
        self.shape = (len(x), 1, points, count**rank)
        coordinates = widened(grid).reshape(len(x), points, *(1,) * rank, rank)
        self.weights, self.slopes, offsets = [], [], []
        for i in range(rank):
            taps = ops.iota(count, x.place).view(count, *(1,) * i)
            made = ops.fused(axis, coordinates[..., i], taps, x.shape[-1 - i], outputs=3)
            offsets.append(made[0] * math.prod(x.shape[x.ndim - i :]))
            self.weights.append(made[1])
            self.slopes.append(made[2])
        self.spread = (*x.shape[:2], points, count**rank)
        flat = sum(offsets[1:], offsets[0]).reshape(len(x), 1, points * count**rank)
        self.positions = flat.expand(*x.shape[:2], flat.shape[2])

    def product(self, sloped: int | None = None) -> Tensor:
        """Each tap's weight, or its derivative along the axis `sloped`."""
        factors = [self.slopes[i] if i == sloped else w for i, w in enumerate(self.weights)]
        return math.prod(factors[1:], start=factors[0]).reshape(self.shape)

    def values(self, x: Tensor) -> Tensor:
        return ops.gather(x.flatten(2), 2, self.positions).view(self.spread)


def _weighted_sum(x: Expr, weight: Expr, scale: Expr) -> Expr:
    # A tap outside the image must not bring in an infinity.
    return s.sum(s.where(weight.eq(0), 0, x * weight * scale))


def _sample(rank: int, x: Tensor, grid: Tensor, *options: Any) -> Tensor:
    require(x.ndim == rank + 2, f"expected a {rank + 2}-D input, not {x.meta}")
    taps = _Taps(x, grid, *options)
    out = ops.fused(_weighted_sum, taps.values(x), taps.product(), 1, axes=(3,))
    return finished(out.reshape(*x.shape[:2], *grid.shape[1:-1]), x.dtype)


lowers("grid_sampler_2d")(lambda *args: _sample(2, *args))
lowers("grid_sampler_3d")(lambda *args: _sample(3, *args))


@lowers("grid_sampler_2d_backward grid_sampler_3d_backward")
def sample_backward(grad: Tensor, x: Tensor, grid: Tensor, *options: Any) -> Any:
    taps, dx = _Taps(x, grid, *options[:3]), None
    grad, values = widened(grad).flatten(2)[..., None], taps.values(x)
    if options[3][0]:
        dx = ops.zeros((*x.shape[:2], math.prod(x.shape[2:])), grad.dtype, x.place)
        ops.scatter_(dx, 2, taps.positions, (grad * taps.product()).flatten(2), True)
        dx = finished(dx.view(x.shape), x.dtype)
    axes = range(grid.shape[-1])
    slopes = [ops.fused(_weighted_sum, values, taps.product(i), grad, axes=(1, 3)) for i in axes]
    return dx, finished(ops.cat(slopes, 3).reshape(grid.shape), grid.dtype)
