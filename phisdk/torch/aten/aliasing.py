"""Views, and the ops that write through one into a copy."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from typing import Any

from phisdk import ops
from phisdk.core.dtype import DataType
from phisdk.core.meta import TensorMeta
from phisdk.core.shapes import wrap_dim
from phisdk.core.tensor import Tensor
from phisdk.ops._declare import require
from phisdk.torch.aten._arguments import Sizes, at_least_1d, data_type
from phisdk.torch.aten._table import decline_unless, lowers, views

views("alias detach lift_fresh")(lambda x: x.with_meta(x.meta))
views("view _unsafe_view")(Tensor.view)
views("as_strided _reshape_alias")(Tensor.as_strided)
views("permute")(Tensor.permute)
views("transpose.int")(Tensor.transpose)
views("unsqueeze")(Tensor.unsqueeze)
views("squeeze squeeze.dim")(Tensor.squeeze)
views("select.int")(Tensor.select)
views("t")(lambda x: x.transpose(0, -1))
views("expand")(lambda x, shape, implicit=False: x.expand(shape))
views("squeeze.dims")(lambda x, dims: x.squeeze(dims) if dims else x.with_meta(x.meta))


@views("slice.Tensor")
def sliced(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    return x.slice(dim, start, end, step)


@views("unfold")
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    windows = at_least_1d(x).unfold(dim, size, step)
    return windows if x.ndim else windows[0]


@views("diagonal")
def diagonal(x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    first, second = wrap_dim(first, x.ndim), wrap_dim(second, x.ndim)
    require(first != second, f"diagonal dimensions cannot be identical: both are {first}")
    x = x.slice(second, offset, None) if offset >= 0 else x.slice(first, -offset, None)
    rest = [dim for dim in range(x.ndim) if dim not in (first, second)]
    shape = [*(x.shape[dim] for dim in rest), min(x.shape[first], x.shape[second])]
    strides = [*(x.strides[dim] for dim in rest), x.strides[first] + x.strides[second]]
    return x.as_strided(shape, strides)


@views("split_with_sizes unsafe_split_with_sizes")
def split_with_sizes(x: Tensor, sizes: Sizes, dim: int = 0) -> list[Tensor]:
    require(
        x.ndim and sum(sizes) == x.shape[wrap_dim(dim, x.ndim)], f"{sizes} cannot split {x.meta}"
    )
    starts = accumulate(sizes, initial=0)
    return [x.narrow(dim, start, size) for start, size in zip(starts, sizes, strict=False)]


@views("split.Tensor unsafe_split.Tensor")
def split(x: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    starts = range(0, x.shape[dim] or 1, size or 1)
    return [x.slice(dim, start, start + size) for start in starts]


@views("unbind.int")
def unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, position) for position in range(x.shape[dim])]


def _recast(x: Tensor, dtype: DataType, shape: Sizes, outer: Sizes) -> Tensor:
    """The same bytes as elements of another size. `outer` are the old strides that remain."""
    scaled = [divmod(n * x.dtype.itemsize, dtype.itemsize) for n in (x.offset, *outer)]
    require(not any(rest for _, rest in scaled), f"{x.meta} is not aligned for {dtype}")
    offset, *strides = (whole for whole, _ in scaled)
    strides += [1] * (len(shape) - len(strides))
    return Tensor(TensorMeta(x.place, dtype, tuple(shape), tuple(strides)), x.storage, offset)


@views("view.dtype")
def view_as_dtype(x: Tensor, torch_dtype: Any) -> Tensor:
    dtype = data_type(torch_dtype)
    if dtype.itemsize == x.dtype.itemsize:
        return x.bitcast(dtype)
    require(x.ndim and x.strides[-1] == 1, f"the last dimension of {x.meta} must be dense")
    length, rest = divmod(x.shape[-1] * x.dtype.itemsize, dtype.itemsize)
    require(not rest, f"the last dimension of {x.meta} does not divide into {dtype}")
    return _recast(x, dtype, (*x.shape[:-1], length), x.strides[:-1])


@views("view_as_real")
def view_as_real(x: Tensor) -> Tensor:
    require(x.dtype.is_complex, "view_as_real is only supported for complex tensors")
    return _recast(x, x.dtype.real, (*x.shape, 2), x.strides)


@views("view_as_complex")
def view_as_complex(x: Tensor) -> Tensor:
    decline_unless(x.dtype in (DataType.float32, DataType.float64), "the parts are narrow")
    require(x.shape[-1:] == (2,) and x.strides[-1] == 1, "the last dimension must be a dense pair")
    dtype = DataType.complex64 if x.dtype is DataType.float32 else DataType.complex128
    return _recast(x, dtype, x.shape[:-1], x.strides[:-1])


def _copy_in_storage(x: Tensor) -> Tensor:
    """A copy with the same strides and offset, which later views of its storage rely on."""
    if x.meta.repeats_elements or (x.meta.is_dense and x.nbytes == x.storage.nbytes):
        return ops.copy(x)
    whole = x.as_strided((x.storage.nbytes // x.dtype.itemsize,), (1,), 0)
    return ops.copy(whole).as_strided(x.shape, x.strides, x.offset)


def _scatter_through(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def scatter(x: Tensor, source: Tensor, *where: Any) -> Tensor:
        out = _copy_in_storage(x)
        part = view(out, *where)
        require(
            part.shape == source.shape, f"expected src of shape {part.shape}, not {source.shape}"
        )
        ops.copy_(part, source)
        return out

    return scatter


def _gradient_through(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def backward(grad: Tensor, shape: Sizes, *where: Any) -> Tensor:
        out = ops.zeros(shape, grad.dtype, grad.place)
        ops.copy_(view(out, *where), grad)
        return out

    return backward


for _name, _view in (("slice", sliced), ("select", Tensor.select), ("diagonal", diagonal)):
    lowers(f"{_name}_scatter")(_scatter_through(_view))
    lowers(f"{_name}_backward")(_gradient_through(_view))


@lowers("as_strided_scatter")
def as_strided_scatter(
    x: Tensor, source: Tensor, shape: Sizes, strides: Sizes, offset: int | None = None
) -> Tensor:
    require(source.shape == tuple(shape), f"expected src of shape {shape}, not {source.shape}")
    out = _copy_in_storage(x)
    ops.copy_(out.as_strided(shape, strides, offset), source)
    return out
