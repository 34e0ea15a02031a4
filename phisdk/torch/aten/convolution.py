"""Convolution."""

from __future__ import annotations

from phisdk import ops
from phisdk.torch.aten._table import decline_unless, lowers


@lowers("convolution")
def convolution(x, weight, bias, stride, padding, dilation, transposed, output_padding, groups):
    decline_unless(not transposed and x.ndim in (3, 4), "it is transposed or 3-D")
    if x.ndim == 4:
        return ops.conv2d(x, weight, bias, stride, padding, dilation, groups)
    window = (1, *stride), (0, *padding), (1, *dilation)
    return ops.conv2d(x.unsqueeze(2), weight.unsqueeze(2), bias, *window, groups).squeeze(2)
