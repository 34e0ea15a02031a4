"""out = (s - mean(s)) / sqrt(var(s) + eps) * weight + bias, where s = x + residual.

RMS norm is the same with the mean taken as zero.
"""

import triton
import triton.language as tl

from ..launch import Buffer, Call, Machine, Plan, Spec, cached_plan
from ..launch.spec import require_dense, require_floats
from ..rows import Rows, inside, load_tile, row_span, store_per_row, store_tile


@triton.jit
def load_per_column(pointer: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.load(pointer + columns[None, :], columns[None, :] < width, other=0.0).to(tl.float32)


@triton.jit
def _load_sum(
    x: tl.tuple, residual: tl.tuple, summed: tl.tuple, span: tl.tuple, columns: tl.tensor,
    EVICTION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    values = load_tile(x, span, columns, 0.0, EVICTION)
    if residual is not None:
        values += load_tile(residual, span, columns, 0.0, EVICTION)
        # Round as a separate addition would, so that backward sees the values normalised here.
        if summed is not None:
            values = values.to(summed[0].dtype.element_ty).to(tl.float32)
        else:
            values = values.to(x[0].dtype.element_ty).to(tl.float32)
    return values


@triton.jit
def _moments(
    values: tl.tensor, span: tl.tuple, columns: tl.tensor, count: tl.tensor, CENTER: tl.constexpr
) -> tl.tuple:
    """The mean, and the sum of squares about it: subtracting squared means would cancel."""
    if CENTER:
        mean = tl.sum(values, 1, keep_dims=True) / count
        values = tl.where(inside(span, columns), values - mean, 0.0)
    else:
        mean = tl.zeros((values.shape[0], 1), tl.float32)
    return mean, tl.sum(values * values, 1, keep_dims=True)


@triton.jit
def _store(
    out: tl.tuple, summed: tl.tuple, weight: tl.tensor, bias: tl.tensor, span: tl.tuple,
    columns: tl.tensor, values: tl.tensor, mean: tl.tensor, rstd: tl.tensor,
) -> None:  # fmt: skip
    if summed is not None:
        store_tile(summed, span, columns, values)
    values = (values - mean) * rstd
    if weight is not None:
        values *= load_per_column(weight, columns, span[3])
    if bias is not None:
        values += load_per_column(bias, columns, span[3])
    store_tile(out, span, columns, values)


@triton.jit
def norm_forward(
    out: tl.tuple, x: tl.tuple, weight: tl.tensor, bias: tl.tensor, residual: tl.tuple,
    summed: tl.tuple, means: tl.tensor, rstds: tl.tensor, shape: tl.tuple, eps: tl.tensor,
    CENTER: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr,
) -> None:  # fmt: skip
    span = row_span(shape, tl.program_id(0), ROWS)
    columns = tl.arange(0, BLOCK)
    if WHOLE:
        values = _load_sum(x, residual, summed, span, columns, "")
        mean, squares = _moments(values, span, columns, tl.maximum(shape[2], 1), CENTER)
        rstd = tl.rsqrt(squares / shape[2] + eps)
        _store(out, summed, weight, bias, span, columns, values, mean, rstd)
    else:
        mean = tl.zeros((ROWS, 1), tl.float32)
        squares = tl.zeros((ROWS, 1), tl.float32)
        for start in range(0, shape[2], BLOCK):
            values = _load_sum(x, residual, summed, span, start + columns, "evict_last")
            count = tl.minimum(shape[2] - start, BLOCK)
            own_mean, own_squares = _moments(values, span, start + columns, count, CENTER)
            gap, share = own_mean - mean, count / (start + count)  # Chan's merge
            mean += gap * share
            squares += own_squares + gap * (gap * (share * start))
        rstd = tl.rsqrt(squares / shape[2] + eps)
        for start in range(0, shape[2], BLOCK):
            values = _load_sum(x, residual, summed, span, start + columns, "evict_first")
            _store(out, summed, weight, bias, span, start + columns, values, mean, rstd)
    store_per_row(means, span, mean)
    store_per_row(rstds, span, rstd)


@cached_plan
def plan_norm(
    machine: Machine,
    out: Spec,
    x: Spec,
    weight: Spec | None = None,
    bias: Spec | None = None,
    residual: Spec | None = None,
    summed: Spec | None = None,
    mean: Spec | None = None,
    rstd: Spec | None = None,
    *,
    eps: float,
    center: bool = True,
    axes: int = 1,
) -> Plan:
    """`run(out, x, weight, bias, residual, summed, mean, rstd)`; RMS norm without `center`.

    The last three are optional outputs: `x + residual`, which may overwrite either, and one value
    a row for backward. The last `axes` axes are normalised.
    """
    require_floats(out=out, x=x, weight=weight, bias=bias, residual=residual, summed=summed)
    rows = Rows(-axes, axes, out=out, x=x, residual=residual, summed=summed)
    require_dense(rows.width, weight=weight, bias=bias)
    require_dense(rows.count, mean=mean, rstd=rstd)
    scale, shift, means, rstds = (Buffer.of(spec) for spec in (weight, bias, mean, rstd))
    tiling = rows.tiling(machine, held=32)
    call = Call(
        norm_forward, rows.tiles(tiling), weight=scale, bias=shift, means=means, rstds=rstds,
        eps=float(eps), CENTER=center, **rows.arguments(tiling),
    )  # fmt: skip
    result, source, added, total = rows.buffers.values()
    return Plan(machine, (result, source, scale, shift, added, total, means, rstds), [call])
