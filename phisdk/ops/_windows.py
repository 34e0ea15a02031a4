"""Sliding windows over an image's last dimensions, shared by convolution and pooling."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

from phisdk.core.layout import DataLayout
from phisdk.core.meta import TensorMeta
from phisdk.core.shapes import Shape
from phisdk.core.tensor import Tensor
from phisdk.ops import scalar as s
from phisdk.ops._declare import per_dim, require, suggested_layout
from phisdk.ops.arithmetic import add
from phisdk.ops.arrangement import pad
from phisdk.ops.creation import ones, zeros
from phisdk.ops.reductions import sum as total
from phisdk.ops.scalar import Expr


class Window(NamedTuple):
    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    ceil_mode: bool = False

    @classmethod
    def of(cls, rank: int, size: Shape, attrs: dict[str, Any]) -> Window:
        return cls(
            per_dim(size, rank, "the kernel size"),
            per_dim(attrs["stride"] or size, rank, "stride"),
            per_dim(attrs["padding"], rank, "padding", 0),
            per_dim(attrs.get("dilation", (1,)), rank, "dilation"),
            attrs.get("ceil_mode", False),
        )

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def axes(self) -> Shape:
        """The dimensions of `over` that run within a window."""
        return tuple(range(-self.rank, 0))

    @property
    def reach(self) -> Shape:
        return tuple(d * (k - 1) + 1 for k, d in zip(self.size, self.dilation, strict=True))

    def counts(self, image: Shape) -> Shape:
        """How many windows fit along each dimension."""
        counts = []
        for n, reach, step, border in zip(
            image, self.reach, self.stride, self.padding, strict=True
        ):
            count = (n + 2 * border - reach + self.ceil_mode * (step - 1)) // step + 1
            # The last window may not start in the padding.
            counts.append(count - (self.ceil_mode and (count - 1) * step >= n + border))
        require(min(counts) > 0, f"a window of {self.reach} does not fit an image of {image}")
        return tuple(counts)

    def _padded(self, image: Shape, counts: Shape) -> list[int]:
        sides = zip(image, counts, self.reach, self.stride, self.padding, strict=True)
        return [
            max((count - 1) * step + reach, border + n) for n, count, reach, step, border in sides
        ]

    def _view(self, padded: Tensor, counts: Shape) -> Tensor:
        lead = padded.ndim - self.rank
        steps = zip(padded.strides[lead:] * 2, self.stride + self.dilation, strict=True)
        strides = (*padded.strides[:lead], *map(math.prod, steps))
        return padded.as_strided((*padded.shape[:lead], *counts, *self.size), strides)

    def over(self, x: Tensor, fill: float = 0, counts: Shape = ()) -> Tensor:
        """A view of shape (..., *window counts, *window size)."""
        image = x.shape[-self.rank :]
        counts, widths = counts or self.counts(image), list[int]()
        for n, border, padded in zip(image, self.padding, self._padded(image, counts), strict=True):
            widths[:0] = border, padded - n - border
        return self._view(pad(x, widths, fill) if any(widths) else x, counts)

    def fold(self, patches: Tensor, image: Shape) -> Tensor:
        """The adjoint of `over`: each window added back to where it lies in the image."""
        lead, counts = patches.shape[: -2 * self.rank], patches.shape[-2 * self.rank : -self.rank]
        out = zeros((*lead, *self._padded(image, counts)), patches.dtype.compute, patches.place)
        targets = self._view(out, counts)
        # Taps less than a stride apart never meet, so one call adds them all.
        runs = [-(-step // gap) for step, gap in zip(self.stride, self.dilation, strict=True)]
        cuts = [
            [slice(start, start + run) for start in range(0, size, run)]
            for size, run in zip(self.size, runs, strict=True)
        ]
        for cut in itertools.product(*cuts):
            part = targets[..., *cut]
            add(part, patches[..., *cut], out=part)
        return out[..., *(slice(p, p + n) for p, n in zip(self.padding, image, strict=True))]

    def areas(self, x: Tensor, with_padding: bool) -> Any:
        """How many elements each window of `x` averages, broadcast like the result of `over`."""
        image = x.shape[-self.rank :]
        if not self.ceil_mode and (with_padding or not any(self.padding)):
            return math.prod(self.size)
        counts, counter = self.counts(image), self
        if with_padding:
            image = tuple(n + 2 * border for n, border in zip(image, self.padding, strict=True))
            counter = self._replace(padding=(0,) * self.rank)
        return total(
            counter.over(ones(image, x.dtype.compute, x.place), 0, counts), self.axes, True
        )


def image_strides(shape: Shape, rank: int, *operands: TensorMeta) -> Shape:
    """Channels last if a batched operand is, as in PyTorch."""
    batched = (meta for meta in operands if meta.ndim == rank + 2)
    channels_last = any(suggested_layout(meta) is DataLayout.NHWC for meta in batched)
    return (DataLayout.NHWC if channels_last else DataLayout.NCHW).strides(shape)


def peak_and_position(x: Expr, position: Expr, outside: Expr) -> tuple[Expr, Expr]:
    """The largest value and its first position, or NaN and its last."""
    peak = s.amax(x)
    first = s.amin(s.where(x.eq(peak), position, outside))
    last = s.amax(s.where(s.isnan(x), position, 0))
    return peak.to(x.dtype), s.where(s.isnan(peak), last, first) if x.dtype.is_float else first
