"""Ragged batches: ops over each innermost sequence of a LoDTensor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from phisdk.core.errors import DTypeError
from phisdk.core.tensor import Tensor
from phisdk.core.variables import LoDTensor, get_tensor, share_dims_and_lod
from phisdk.ops import reductions
from phisdk.ops._declare import FLOAT, require, require_kind
from phisdk.ops.creation import empty, full, tensor
from phisdk.ops.indexing import index_copy_, index_select
from phisdk.ops.normalization import softmax

_POOLS = {
    "sum": lambda block: reductions.sum(block, 1),
    "mean": lambda block: reductions.mean(block, 1),
    "sqrt": lambda block: reductions.mean(block, 1) * math.sqrt(block.shape[1]),
    "max": lambda block: reductions.amax(block, 1),
    "min": lambda block: reductions.amin(block, 1),
    "first": lambda block: block[:, 0],
    "last": lambda block: block[:, -1],
}
_ALIASES = {"average": "mean"}


def _offsets(x: LoDTensor) -> Any:
    if not isinstance(x, LoDTensor):
        raise DTypeError(f"expected a LoDTensor, got {type(x).__name__}")
    return np.array(x.lod[-1])


def _by_length(x: LoDTensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each length: which sequences have it, their rows, and their data as one dense block.

    Nothing is padded, so one long sequence among many short ones costs only its own rows.
    """
    offsets, data = _offsets(x), x.tensor
    lengths = np.diff(offsets)
    for length in np.unique(lengths[lengths > 0]).tolist():
        which = np.flatnonzero(lengths == length)
        rows = tensor((offsets[which, None] + np.arange(length)).ravel(), data.place)
        block = index_select(data, 0, rows).reshape(len(which), length, *data.shape[1:])
        yield tensor(which, data.place), rows, block


def sequence_pool(x: LoDTensor, pool_type: str = "sum", pad_value: float = 0) -> Any:
    """One row for each sequence: its sum, mean, sqrt (sum / sqrt(length)), max, min, first or last.

    An empty sequence gives `pad_value`. With nested LoD, the result keeps the outer levels.
    """
    name = str(pool_type).strip().lower()
    pool = _POOLS.get(_ALIASES.get(name, name))
    require(pool, f"sequence_pool: pool_type is one of {', '.join(_POOLS)}, not {pool_type!r}")
    assert pool
    count, data = len(_offsets(x)) - 1, get_tensor(x)
    dtype = pool(full((1, 1), 0, data.dtype)).dtype
    out = full((count, *data.shape[1:]), pad_value, dtype, data.place)
    for which, _, block in _by_length(x):
        index_copy_(out, 0, which, pool(block))
    return LoDTensor(out, x.lod[:-1]) if len(x.lod) > 1 else out


def sequence_softmax(x: LoDTensor) -> Any:
    """Softmax down the rows of each sequence."""
    _offsets(x)
    data = get_tensor(x)
    out = empty(data.shape, require_kind(data.dtype, FLOAT), data.place)
    for _, rows, block in _by_length(x):
        index_copy_(out, 0, rows, softmax(block, 1).flatten(0, 1))
    return share_dims_and_lod(x, out)


def _padded_rows(lengths: Any, width: int, place: Any) -> Tensor:
    """Where each row of a ragged batch lies once every sequence is `width` rows long."""
    shifts = np.arange(len(lengths)) * width - (np.cumsum(lengths) - lengths)
    return tensor(np.arange(lengths.sum()) + np.repeat(shifts, lengths), place)


def sequence_pad(
    x: LoDTensor, pad_value: float = 0, max_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """A dense (sequences, max_length, ...) tensor, and the length of each sequence."""
    lengths, data = np.diff(_offsets(x)), get_tensor(x)
    longest = int(lengths.max(initial=0))
    width = longest if max_length is None else max_length
    require(width >= longest, f"sequence_pad: a sequence of {longest} does not fit in {width}")
    out = full((len(lengths), width, *data.shape[1:]), pad_value, data.dtype, data.place)
    index_copy_(out.flatten(0, 1), 0, _padded_rows(lengths, width, data.place), data)
    return out, tensor(lengths, data.place)


def sequence_unpad(x: Tensor, lengths: Any) -> LoDTensor:
    """The first `lengths[i]` rows of each `x[i]`, end to end."""
    if not isinstance(x, Tensor):
        raise DTypeError(f"sequence_unpad takes a dense tensor, not {type(x).__name__}")
    counts = tensor(lengths, "cpu").numpy()
    require(counts.dtype.kind in "iu" or not counts.size, "sequence_unpad: lengths are integers")
    counts = counts.astype(np.int64)
    require(
        x.ndim >= 2 and counts.shape == x.shape[:1] and all((counts >= 0) & (counts <= x.shape[1])),
        f"sequence_unpad: the lengths {counts} do not fit shape {list(x.shape)}",
    )
    rows = index_select(x.flatten(0, 1), 0, _padded_rows(counts, x.shape[1], x.place))
    return LoDTensor.from_lengths(rows, counts.tolist())
