"""Joining, repeating, padding and reordering."""

from __future__ import annotations

from phisdk import ops
from phisdk.core.tensor import Tensor
from phisdk.ops._declare import require
from phisdk.torch.aten._arguments import Sizes, dense_copy, finished, suggested_layout
from phisdk.torch.aten._table import decline_unless, lowers

lowers("cat")(lambda tensors, dim=0: ops.cat(tensors, dim))
lowers("stack")(ops.stack)
lowers("tril")(lambda x, diagonal=0: ops.tril(x, diagonal))
lowers("triu")(lambda x, diagonal=0: ops.triu(x, diagonal))
lowers("flip")(lambda x, dims: ops.flip(x, dims) if dims and x.ndim else ops.copy(x))
lowers("constant_pad_nd")(lambda x, widths, value=0: ops.pad(x, widths, value))


@lowers("repeat")
def repeat(x: Tensor, counts: Sizes) -> Tensor:
    require(len(counts) >= x.ndim, f"{len(counts)} repeats are too few for {x.ndim} dimensions")
    require(min(counts, default=0) >= 0, f"the repeats must not be negative: {counts}")
    pairs = list(zip(counts, (1,) * (len(counts) - x.ndim) + x.shape, strict=True))
    spaced = x.view([n for _, size in pairs for n in (1, size)])
    tiled = dense_copy(spaced.expand([n for pair in pairs for n in pair]))
    return tiled.view([count * size for count, size in pairs])


@lowers("channel_shuffle")
def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    fits = x.ndim > 2 and x.numel and groups > 0 and x.shape[1] % groups == 0
    decline_unless(fits, "the input is empty or does not divide into the groups")
    shuffled = dense_copy(x.reshape(len(x), groups, -1, *x.shape[2:]).transpose(1, 2))
    return finished(shuffled.view(x.shape), x.dtype, suggested_layout(x))
