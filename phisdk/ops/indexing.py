"""Reading and writing at positions that tensors give. A bad index raises by the next wait."""

from __future__ import annotations

import math
from collections.abc import Sequence

from phisdk.core.dtype import DataType, Kind
from phisdk.core.errors import OutOfRangeError
from phisdk.core.shapes import Shape, broadcast_shapes, memory_order, wrap_dim
from phisdk.core.tensor import Tensor
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.entry import op
from phisdk.dispatch.op import Result
from phisdk.dispatch.params import Dim, Input, Value
from phisdk.dispatch.samples import Sample, indices
from phisdk.ops import scalar as s
from phisdk.ops._declare import require, require_kind
from phisdk.ops.creation import copy, copy_, empty, iota
from phisdk.ops.fusion import fused
from phisdk.ops.scalar import Expr

_INDEX = {"index": DataType.int64}


def _check_index(x: Input, dim: int, index: Input) -> None:
    require_kind(index.dtype, [Kind.INTEGER], "the index")
    if index.numel and x.ndim and not x.shape[dim]:
        raise OutOfRangeError(f"an index is out of bounds for dimension {dim} of size 0")


def _check_fits(index: Input, tensor: Input, except_dim: int | None) -> None:
    sizes = zip(index.shape or (1,), tensor.shape or (1,), strict=False)
    require(
        not index.numel
        or (
            max(index.ndim, 1) == max(tensor.ndim, 1)
            and all(n <= limit for dim, (n, limit) in enumerate(sizes) if dim != except_dim)
        ),
        f"an index of shape {list(index.shape)} does not fit shape {list(tensor.shape)}",
    )


def _with_size(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


def _is_aligned(x: Input, dim: int, index: Input) -> bool:
    return bool(x.ndim and index.ndim) and x.shape == _with_size(index.shape, dim, x.shape[dim])


def _at_least_1d(x: Tensor) -> Tensor:
    return x if x.ndim else x[None]


def _aligned(x: Tensor, dim: int | None, index: Tensor) -> Tensor:
    cuts = [slice(None if d == dim else n) for d, n in enumerate(index.shape)]
    return _at_least_1d(x)[tuple(cuts)]


@op(
    primitive=True,
    fixed=_INDEX,
    samples=[
        Sample((5, 7), 1, indices((5, 67), 7)),
        Sample((5, 3, 4), 0, indices((2, 2, 4), 5)),
        Sample((9,), 0, indices((300,), 9)),
    ],
)
def gather(x: Input, dim: Dim, index: Input) -> Result:
    """out[i][j] = x[i][index[i][j]], for `dim` 1.

    A kernel sees `x` and `index` agree in every other dimension.
    """
    _check_index(x, dim, index)
    _check_fits(index, x, dim)
    return Result(index.shape, x.dtype)


@gather.op.rewrite(lambda ctx: not _is_aligned(ctx.inputs[0], ctx.attrs["dim"], ctx.inputs[1]))
def _aligned_gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    positions = _at_least_1d(index)
    return gather(_aligned(x, dim, positions), dim, positions).reshape(index.shape)


@op(
    primitive=True,
    output_count=0,
    mutates=("x",),
    fixed=_INDEX,
    samples=[
        Sample((300,), 0, indices((67,), 300, unique=True), (67,)),
        Sample((5, 7), 1, indices((5, 20), 7), (5, 20), True),
        Sample((5, 3, 4), 0, indices((6, 2, 4), 5), (6, 3, 4), True),
    ],
)
def scatter_(x: Input, dim: Dim, index: Input, source: Input, accumulate: bool = False) -> None:
    """x[i][index[i][j]] = source[i][j], for `dim` 1; with `accumulate`, duplicates add up.

    A kernel sees `index` and `source` of one shape, which `x` shares in every other dimension.
    """
    _check_index(x, dim, index)
    _check_fits(index, x, dim)
    _check_fits(index, source, None)
    require(source.dtype is x.dtype, f"the source is {source.dtype}, and the target {x.dtype}")


def _is_odd_scatter(ctx: KernelContext) -> bool:
    x, index, source = ctx.inputs
    aligned = index.numel and _is_aligned(x, ctx.attrs["dim"], index)
    return not aligned or index.shape != source.shape


@scatter_.op.rewrite(_is_odd_scatter)
def _aligned_scatter(
    x: Tensor, dim: int, index: Tensor, source: Tensor, accumulate: bool
) -> Tensor:
    if index.numel:
        index = _at_least_1d(index)
        scatter_(_aligned(x, dim, index), dim, index, _aligned(source, None, index), accumulate)
    return x


def scatter(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return scatter_(copy(x), dim, index, source)


def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return scatter_(copy(x), dim, index, source, True)


def _spread(index: Tensor, shape: Shape, dim: int) -> Tensor:
    """A vector of positions along `dim`, repeated over the rest of `shape`."""
    column = index.reshape(_with_size((1,) * len(shape), dim, index.numel))
    return column.expand(_with_size(shape, dim, index.numel))


@op(
    fixed=_INDEX,
    samples=[Sample((5, 67), 0, indices((9,), 5)), Sample((2, 7, 3), 1, indices((20,), 7))],
)
def index_select(x: Input, dim: Dim, index: Input) -> Result:
    """The slices of `x` along `dim` that a vector of positions names."""
    _check_index(x, dim, index)
    require(index.ndim <= 1, f"the index must be a vector, not {index}")
    require(x.ndim or index.numel == 1, "a 0-d tensor takes exactly one index")
    return Result(_with_size(x.shape, dim, index.numel) if x.ndim else (), x.dtype)


@index_select.op.decomposed
def _index_select(ctx: KernelContext, x: Tensor, index: Tensor) -> Tensor:
    x, dim = _at_least_1d(x), ctx.attrs["dim"]
    return gather(x, dim, _spread(index, x.shape, dim)).reshape(ctx.outputs[0].shape)


@op(fixed=_INDEX, samples=[Sample(indices((2, 9), 11), (11, 67)), Sample(indices((), 3), (3, 4))])
def embedding(index: Input, weight: Input) -> Result:
    """The rows of `weight` that `index` names."""
    require(weight.ndim == 2, f"the weight must be a matrix, not {weight}")
    _check_index(weight, 0, index)
    return Result((*index.shape, weight.shape[1]), weight.dtype)


@embedding.op.decomposed
def _embedding(index: Tensor, weight: Tensor) -> Tensor:
    return index_select(weight, 0, index.reshape(-1)).reshape(*index.shape, weight.shape[1])


def index_add_(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Add each slice of `source` to the slice of `x` that `index` names."""
    return _scatter_slices(x, dim, index, source, True)


def index_copy_(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Write each slice of `source` over the slice of `x` that `index` names."""
    return _scatter_slices(x, dim, index, source, False)


def _scatter_slices(x: Tensor, dim: int, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    target, source, dim = _at_least_1d(x), _at_least_1d(source), wrap_dim(dim, x.ndim)
    expected = _with_size(target.shape, dim, index.numel)
    require(index.ndim <= 1, f"the index must be a vector, not {index.meta}")
    require(source.shape == expected, f"the source must have shape {expected}, not {source.shape}")
    scatter_(target, dim, _spread(index, expected, dim), source, accumulate)
    return x


def nonzero(x: Tensor) -> Tensor:
    """The position of each non-zero element, one to a row. This waits for the device."""
    found = x.astype(DataType.bool).reshape(-1)
    ranks = Tensor.ops.cumsum(found, 0)
    count = ranks[-1].item() if x.numel else 0
    # Every zero goes to slot 0, which is then dropped.
    offsets = empty(count + 1, DataType.int64, x.place)
    scatter_(offsets, 0, ranks * found, iota(x.numel, x.place))
    positions = empty((x.ndim, count), DataType.int64, x.place).mT
    for dim, size in enumerate(x.shape):
        step = math.prod(x.shape[dim + 1 :])
        fused(_coordinate, offsets[1:], step, size, out=positions[:, dim])
    return positions


def _coordinate(offset: Expr, step: Expr, size: Expr) -> Expr:
    return s.fmod(s.trunc_divide(offset, step), size)


def _linear_position(*operands: Expr) -> Expr:
    """From each index and its dimension's size; -1, which kernels refuse, if any is outside."""
    position, inside = s.const(0), s.const(True)
    for index, size in zip(operands[::2], operands[1::2], strict=True):
        index = index.to(DataType.int64)
        wrapped = s.where(index < 0, index + size, index)
        position, inside = position * size + wrapped, inside & (wrapped >= 0) & (wrapped < size)
    return s.where(inside, position, -1)


class _Selection:
    """NumPy-style indices, as positions along one dimension that merges the indexed ones."""

    def __init__(self, x: Tensor, given: Sequence[Tensor | None]) -> None:
        by_dim = _integer_indices(x, given)
        dims = list(by_dim)
        require(dims, "give at least one index tensor")
        rest = [dim for dim in range(x.ndim) if dim not in by_dim]
        self.dim = dims[0] if dims[-1] - dims[0] + 1 == len(dims) else 0
        self.source = x.permute(*rest[: self.dim], *dims, *rest[self.dim :])
        before, after = self.source.shape[: self.dim], self.source.shape[self.dim + len(dims) :]
        self.merged = (*before, math.prod(x.shape[dim] for dim in dims), *after)
        try:
            broadcast_shapes(*(index.shape for index in by_dim.values()))
        except ValueError as error:
            raise OutOfRangeError(f"the index tensors do not broadcast: {error}") from None
        pairs = [item for dim, index in by_dim.items() for item in (index, x.shape[dim])]
        positions = fused(_linear_position, *pairs)
        self.shape = (*before, *positions.shape, *after)
        self.positions, self.indices = positions.reshape(-1), list(by_dim.values())

    def result_order(self) -> Shape:
        """PyTorch's order in memory for the selected elements."""
        end, strides = self.dim + len(self.indices), self.source.strides
        spanned = self.shape[self.dim : len(self.shape) - len(strides[end:])]
        kept = (*strides[: self.dim], *(0 for _ in spanned), *strides[end:])
        given = [index.expand(spanned).strides for index in self.indices]
        padded = [(0,) * self.dim + steps + (0,) * len(strides[end:]) for steps in given]
        return memory_order(self.shape, kept, *padded)


def _integer_indices(x: Tensor, given: Sequence[Tensor | None]) -> dict[int, Tensor]:
    by_dim: dict[int, Tensor] = {}
    dim = 0
    for index in given:
        is_mask = index is not None and index.dtype in (DataType.bool, DataType.uint8)
        covered = index.ndim if index is not None and is_mask else 1
        if dim + covered > x.ndim:
            raise OutOfRangeError(f"too many indices for a tensor of {x.ndim} dimensions")
        if index is not None and is_mask:
            if index.shape != x.shape[dim : dim + covered]:
                raise OutOfRangeError(f"a mask of shape {index.shape} does not match {x.shape}")
            found = nonzero(index)
            by_dim |= {dim + i: found[:, i] for i in range(covered)}
        elif index is not None:
            if not index.dtype.is_integer:
                raise OutOfRangeError(f"indices must be integers or bool, not {index.dtype}")
            by_dim[dim] = index
        dim += covered
    return by_dim


def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """x[indices], with a tensor, a mask or None (for `:`) for each leading dimension."""
    at = _Selection(x, indices)
    out = index_select(at.source.reshape(at.merged), at.dim, at.positions).reshape(at.shape)
    if x.is_contiguous and all(index.is_contiguous for index in at.indices):
        return out
    order = at.result_order()
    return out.permute(order).contiguous().permute([order.index(d) for d in range(out.ndim)])


def index_put_(
    x: Tensor, indices: Sequence[Tensor | None], values: Value, accumulate: bool = False
) -> Tensor:
    """x[indices] = values, or += with `accumulate`."""
    at = _Selection(x, indices)
    source = (
        values.astype(x.dtype) if isinstance(values, Tensor) else copy(values, x.dtype, x.place)
    )
    while source.ndim > len(at.shape) and source.shape[0] == 1:
        source = source[0]
    source = source.expand(at.shape).reshape(_with_size(at.merged, at.dim, at.positions.numel))
    target = at.source.reshape(at.merged)
    _scatter_slices(target, at.dim, at.positions, source, accumulate)
    if target.storage is not x.storage:
        copy_(at.source, target.view(at.source.shape))
    return x
