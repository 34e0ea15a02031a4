"""Binary search, unique values and counts."""

from __future__ import annotations

from typing import Any

from phisdk import ops
from phisdk.core.dtype import DataType
from phisdk.core.tensor import Tensor
from phisdk.dispatch.infer import meta_of
from phisdk.ops import scalar as s
from phisdk.ops._declare import require
from phisdk.ops.scalar import Expr
from phisdk.torch.aten._arguments import finished, not_bool
from phisdk.torch.aten._elementwise import promoted_dtype
from phisdk.torch.aten._table import decline_unless, lowers
from phisdk.torch.aten.scattering import tally


def _probe(passed: Expr, step: Expr, length: Expr) -> Expr:
    return s.minimum(passed + step, length) - 1


def _pass_smaller(passed: Expr, probe: Expr, bound: Expr, value: Expr) -> Expr:
    return s.where(bound >= value, passed, probe + 1)


def _pass_equal_too(passed: Expr, probe: Expr, bound: Expr, value: Expr) -> Expr:
    return s.where(bound > value, passed, probe + 1)


@lowers("searchsorted.Tensor searchsorted.Scalar")
def searchsorted(
    bounds: Tensor,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    require(side in (None, "right") or (side == "left" and not right), f"side cannot be {side!r}")
    dtype = promoted_dtype([bounds.meta, meta_of(values)])
    not_bool(dtype)
    is_tensor = isinstance(values, Tensor)
    values = values.astype(dtype) if is_tensor else ops.copy(values, dtype, bounds.place)
    batched = values.ndim and bounds.shape[:-1] == values.shape[:-1]
    require(
        bounds.ndim == 1 or (bounds.ndim and batched), f"{bounds.meta} cannot bound {values.meta}"
    )
    if sorter is not None:
        fits = sorter.shape == bounds.shape and sorter.dtype is DataType.int64
        require(fits, "the sorter must be int64, with the shape of the boundaries")
        bounds = ops.gather(bounds, -1, sorter)
    rows, length = values if bounds.ndim > 1 else values.reshape(-1), bounds.shape[-1]
    passed, bounds = ops.zeros(rows.shape, DataType.int64, bounds.place), bounds.astype(dtype)
    advance = _pass_equal_too if right or side == "right" else _pass_smaller
    for bit in reversed(range(length.bit_length())):
        probe = ops.fused(_probe, passed, 1 << bit, length)
        passed = ops.fused(advance, passed, probe, ops.gather(bounds, -1, probe), rows)
    return finished(passed.reshape(values.shape), DataType.int32 if out_int32 else DataType.int64)


@lowers("bucketize.Tensor bucketize.Scalar")
def bucketize(values: Any, bounds: Tensor, **options: bool) -> Tensor:
    require(bounds.ndim == 1, f"boundaries tensor must be 1 dimension, but got {bounds.meta}")
    return searchsorted(bounds, values, **options)  # type: ignore[arg-type]


def _runs(x: Tensor, flat: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The value of each run of equal neighbours, each element's run, and each run's length."""
    decline_unless(x.numel and not x.dtype.is_complex, "the input is empty or complex")
    starts = ops.pad(flat[1:] != flat[:-1], (1, 0), True)
    values, owners = ops.index(flat, [starts]), ops.cumsum(starts, 0) - 1
    return values, owners, tally(owners, len(values))


def _wanted(x: Tensor, wanted: bool) -> Tensor:
    return x if wanted else ops.empty((0,), x.dtype, x.place)


@lowers("_unique2", reads_data=True)
def unique(x: Tensor, sorted: bool = True, inverse: bool = False, counts: bool = False) -> Any:
    flat, order = ops.sort(x.reshape(-1), 0)
    values, owners, lengths = _runs(x, flat)
    owners = ops.scatter_(ops.empty_like(owners), 0, order, owners).view(x.shape)
    return values, _wanted(owners, inverse), _wanted(lengths, counts)


lowers("_unique", reads_data=True)(lambda *args: unique(*args)[:2])


@lowers("unique_consecutive", reads_data=True)
def unique_consecutive(
    x: Tensor, inverse: bool = False, counts: bool = False, dim: Any = None
) -> Any:
    decline_unless(dim is None or (x.ndim == 1 and dim in (0, -1)), "it compares whole slices")
    values, owners, lengths = _runs(x, x.reshape(-1))
    return values, _wanted(owners.view(x.shape), inverse), _wanted(lengths, counts)


@lowers("bincount", reads_data=True)
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    regular = x.ndim == 1 and x.numel and x.dtype.is_integer and minlength >= 0
    decline_unless(regular and (weights is None or weights.shape == x.shape), "the input is odd")
    least, most = ops.stack([ops.amin(x), ops.amax(x)]).tolist()
    require(least >= 0, "bincount only supports 1-d non-negative integral inputs.")
    if weights is None:
        return tally(x, max(most + 1, minlength))
    dtype = DataType.float32 if weights.dtype is DataType.float32 else DataType.float64
    totals = ops.zeros(max(most + 1, minlength), dtype, x.place)
    return ops.scatter_(totals, 0, x, weights.astype(dtype), True)


def _bin(x: Expr, low: Expr, high: Expr, bins: Expr) -> Expr:
    low, high = low.to(x.dtype.compute), high.to(x.dtype.compute)
    inside = (x >= low) & (x <= high)
    position = s.where(inside, (x - low) * bins / (high - low), 0).to(DataType.int64)
    return s.where(inside, s.minimum(position, bins - 1), bins)


@lowers("histc")
def histc(x: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> Tensor:
    """Integers are accepted, as on PyTorch's accelerators."""
    decline_unless(bins > 0 and low < high and high - low < 1e38, "the range depends on the data")
    decline_unless(x.dtype.is_float or x.dtype.is_integer, f"the input is {x.dtype}")
    positions = ops.fused(
        _bin, x if x.dtype.is_float else x.astype(DataType.float32), low, high, bins
    )
    return ops.copy(tally(positions, bins + 1)[:-1], x.dtype)
