"""Scans and sorts along one dimension."""

from __future__ import annotations

import math

from phisdk.core.dtype import DataType, Kind
from phisdk.core.shapes import Shape
from phisdk.core.tensor import Tensor
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.entry import composite, op
from phisdk.dispatch.op import Result
from phisdk.dispatch.params import Dim, Input
from phisdk.dispatch.samples import Data, Sample
from phisdk.ops._declare import REAL, require, require_kind
from phisdk.ops.arithmetic import add, mul
from phisdk.ops.arrangement import cat
from phisdk.ops.creation import copy, copy_, iota
from phisdk.ops.indexing import gather
from phisdk.ops.reductions import amax

_ROWS = [Sample((3, 67), 1), Sample((5, 3, 4), 0), Sample((1031,), 0), Sample((), 0)]
_LEAST_CHUNK = 8
"""With shorter chunks, narrowing a row down for `topk` costs more than sorting all of it."""


def _one_axis(ctx: KernelContext) -> Shape:
    return (ctx.attrs["dim"],)


def _scanned(x: Input, dtype: DataType | None) -> Result:
    return Result(x.shape, dtype or (x.dtype if x.dtype.kind >= Kind.FLOAT else DataType.int64))


@op(primitive=True, rows=_one_axis, resolved=("dtype",), samples=_ROWS)
def cumsum(x: Input, dim: Dim, *, dtype: DataType | None = None) -> Result:
    """Running sums. Integers add up in int64, and narrow floats in float32."""
    return _scanned(x, dtype)


@op(rows=_one_axis, resolved=("dtype",), samples=[Sample(Data((3, 20), 0.5, 1.5), 1), _ROWS[1]])
def cumprod(x: Input, dim: Dim, *, dtype: DataType | None = None) -> Result:
    """Running products."""
    return _scanned(x, dtype)


@cumprod.op.decomposed
def _cumprod(ctx: KernelContext, x: Tensor) -> Tensor:
    out, reach = copy(x.astype(ctx.dtype), ctx.dtype.compute), 1
    rows = out.movedim(ctx.attrs["dim"], 0)
    while x.ndim and reach < len(rows):
        copy_(rows[reach:], mul(rows[reach:], rows[:-reach]))
        reach *= 2
    return out


@op(primitive=True, rows=_one_axis, samples=[*_ROWS, Sample((3, 67), 1, True)])
def argsort(x: Input, dim: Dim = -1, descending: bool = False) -> Result:
    """The positions that sort `x`. Equal values keep their order, and NaN counts as largest."""
    return Result(x.shape, DataType.int64, None, require_kind(x.dtype, REAL))


@composite(output_count=2, samples=[*_ROWS, Sample((3, 67), 1, True)])
def sort(x: Tensor, dim: Dim = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    """The sorted values and their positions."""
    order = argsort(x, dim, descending)
    return gather(x, dim, order), order


@composite(
    output_count=2,
    samples=[Sample((3, 67), 5), Sample((9, 4), 2, 0, False), Sample((261, 3), 3, 0)],
)
def topk(x: Tensor, k: int, dim: Dim = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest values in order, and their positions."""
    require(0 <= k <= (x.shape[dim] if x.ndim else 1), f"k = {k} is out of range for {x.meta}")
    chunk = math.isqrt(x.shape[dim] // k) if x.ndim and k else 0
    # The least of a chunk would be NaN if it holds one, although NaN sorts last.
    if largest and chunk >= _LEAST_CHUNK:
        rows = x.movedim(dim, -1)
        candidates = _candidates(rows, k, chunk)
        best = argsort(gather(rows, -1, candidates), -1, True).narrow(-1, 0, k)
        order = gather(candidates, -1, best).movedim(-1, dim)
    else:
        order = argsort(x, dim, largest)
        order = order.narrow(dim, 0, k) if x.ndim else order
    return gather(x, dim, order), order


def _candidates(rows: Tensor, k: int, chunk: int) -> Tensor:
    """Ascending positions that include each row's `k` largest values.

    Those lie in the `k` chunks with the largest maxima, or after the last whole chunk.
    """
    *batch, length = rows.shape
    count, left_over = divmod(length, chunk)
    maxima = amax(rows.narrow(-1, 0, count * chunk).reshape(*batch, count, chunk), -1)
    chosen, _ = sort(argsort(maxima, -1, True).narrow(-1, 0, k), -1)
    within = add(mul(chosen.unsqueeze(-1), chunk), iota(chunk, rows.place))
    last = add(iota(left_over, rows.place), count * chunk).expand(*batch, left_over)
    return cat([within.reshape(*batch, k * chunk), last], -1)
