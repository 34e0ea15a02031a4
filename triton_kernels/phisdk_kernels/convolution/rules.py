"""A convolution's geometry, and its tiles."""

import dataclasses
from typing import ClassVar, NamedTuple

import torch

from ..launch import Machine
from ..launch.spec import snug_block
from ..matmul.rules import Tiling, fitting, quickest

Pair = tuple[int, int]

_VENDOR_FLOPS = 2**32
# Gathering takes registers that a plain product gives to larger tiles.
_HALF = {
    Tiling(128, 128, 64, 8, 3): 1.0,
    Tiling(128, 64, 64, 4, 4): 0.8,
    Tiling(64, 64, 64, 4, 4): 0.6,
}
_FLOAT32 = {Tiling(64, 64, 16, 4, 3): 1.0}
_UNALIGNED = {Tiling(64, 64, 16, 4, 2): 1.0}
_DEPTHWISE = Tiling(32, 64, 1, 4, 1)


class Window(NamedTuple):
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1

    def output_size(self, size: tuple[int, ...], taps: tuple[int, ...]) -> tuple[int, ...]:
        if min(*self.stride, *self.dilation, *taps, self.groups) < 1 or min(self.padding) < 0:
            raise ValueError(f"cannot convolve with {taps} taps and {self}")
        axes = zip(size, taps, self.stride, self.padding, self.dilation, strict=True)
        result = tuple(
            (n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in axes
        )
        if min(result) < 1:
            raise ValueError(f"a window of {taps} taps and {self} does not fit an image of {size}")
        return result


@dataclasses.dataclass(frozen=True)
class ConvolutionProblem:
    images: int
    size: tuple[int, ...]  # of the input
    result_size: tuple[int, ...]
    channels: int  # in each group, as are `filters`
    filters: int
    taps: tuple[int, ...]
    window: Window
    dtype: torch.dtype
    transposed: bool = False
    aligned: bool = True  # the image and the weight allow 128-bit loads along the channels
    tf32: bool = False

    ROUNDED: ClassVar = ("images",)

    @property
    def depthwise(self) -> bool:
        return self.channels == self.filters == 1

    @property
    def pixels(self) -> int:
        return self.images * self.result_size[0] * self.result_size[1]

    @property
    def depth(self) -> int:
        return self.channels * self.taps[0] * self.taps[1]

    def _weighted(self, machine: Machine) -> dict[Tiling, float]:
        is_half = self.dtype.itemsize == 2 and machine.is_known_gpu
        tilings = _UNALIGNED if not self.aligned else _HALF if is_half else _FLOAT32
        return fitting(machine, tilings, self.dtype.itemsize)

    def candidates(self, machine: Machine) -> list[Tiling]:
        return [_DEPTHWISE] if self.depthwise else list(self._weighted(machine))

    def by_rule(self, machine: Machine) -> Tiling:
        if machine.wants_large_tiles:
            columns = self.window.groups if self.depthwise else self.filters
            sizes = self.pixels, columns, self.depth
            m, n, k = (
                snug_block(size, most) for size, most in zip(sizes, (1024, 512, 512), strict=True)
            )
            return Tiling(m, n, k, 4, 1)
        if self.depthwise:
            return _DEPTHWISE
        if machine.is_processor:
            depth = next((k for k in (128, 64) if self.channels % k == 0), 32)
            return Tiling(
                128 if self.pixels > 64 else 64, 64 if self.filters > 32 else 32, depth, 4, 1
            )
        groups = self.window.groups
        return quickest(machine, self._weighted(machine), groups, self.pixels, self.filters)

    def gradient_tiling(self, machine: Machine) -> Tiling:
        if machine.wants_large_tiles:
            m, n, k = (snug_block(size, 512) for size in (self.filters, self.channels, self.pixels))
            return Tiling(m, n, k, 4, 1)
        if machine.is_processor:
            return Tiling(64, 64, 128, 4, 1)
        return list(self._weighted(machine))[-1]

    def vendor_by_rule(self, machine: Machine) -> bool:
        """As for matmul: cuDNN for large work, and far sooner off our tensor-core path."""
        fast = self.aligned and (self.tf32 or self.dtype.itemsize == 2)
        flops = 2 * self.window.groups * self.pixels * self.filters * self.depth
        return not self.depthwise and flops >= (_VENDOR_FLOPS if fast else _VENDOR_FLOPS // 64)
