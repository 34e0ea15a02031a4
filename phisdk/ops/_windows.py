"""Sliding windows over an image's last two dimensions, shared by convolution and pooling."""

from __future__ import annotations

from typing import Any, NamedTuple

from phisdk.core.layout import DataLayout
from phisdk.core.meta import TensorMeta
from phisdk.core.shapes import Shape
from phisdk.core.tensor import Tensor
from phisdk.ops._declare import pair, require
from phisdk.ops.arrangement import pad


class Window(NamedTuple):
    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    ceil_mode: bool = False

    @classmethod
    def of(cls, size: Shape, attrs: dict[str, Any]) -> Window:
        return cls(
            pair(size, "the kernel size"),
            pair(attrs["stride"] or size, "stride"),
            pair(attrs["padding"], "padding", 0),
            pair(attrs.get("dilation", (1,)), "dilation"),
            attrs.get("ceil_mode", False),
        )

    @property
    def reach(self) -> Shape:
        return tuple(d * (k - 1) + 1 for k, d in zip(self.size, self.dilation, strict=True))

    def counts(self, image: Shape) -> Shape:
        """How many windows fit, down and across."""
        counts = []
        for n, reach, step, border in zip(
            image, self.reach, self.stride, self.padding, strict=True
        ):
            count = (n + 2 * border - reach + self.ceil_mode * (step - 1)) // step + 1
            # The last window may not start in the padding.
            counts.append(count - (self.ceil_mode and (count - 1) * step >= n + border))
        require(min(counts) > 0, f"a window of {self.reach} does not fit an image of {image}")
        return tuple(counts)

    def over(self, x: Tensor, fill: float = 0) -> Tensor:
        """A view of shape (..., down, across, window height, window width)."""
        image, widths = x.shape[-2:], []
        counts = self.counts(image)
        for i in (1, 0):
            covered = (counts[i] - 1) * self.stride[i] + self.reach[i]
            widths += [self.padding[i], max(covered - image[i] - self.padding[i], 0)]
        x = pad(x, widths, fill) if any(widths) else x
        steps = [
            stride * n
            for stride, n in zip(x.strides[-2:] * 2, self.stride + self.dilation, strict=True)
        ]
        return x.as_strided((*x.shape[:-2], *counts, *self.size), (*x.strides[:-2], *steps))


def image_strides(shape: Shape, *operands: TensorMeta) -> Shape:
    """Channels last if an operand is, as in PyTorch."""
    channels_last = any(meta.ndim == 4 and meta.layout is DataLayout.NHWC for meta in operands)
    return (DataLayout.NHWC if channels_last else DataLayout.NCHW).strides(shape)
