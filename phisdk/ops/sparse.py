"""SelectedRows: gradients and updates whose cost follows the rows used, not the table's height."""

from __future__ import annotations

import numpy as np

from phisdk.core.errors import DTypeError, OutOfRangeError
from phisdk.core.tensor import Tensor
from phisdk.core.variables import SelectedRows, get_tensor
from phisdk.dispatch.explain import explain
from phisdk.ops._declare import require
from phisdk.ops.arithmetic import sub
from phisdk.ops.creation import copy_, empty, tensor, zeros
from phisdk.ops.indexing import gather, index_add_, index_copy_, index_select, scatter_


def _check(x: SelectedRows) -> Tensor:
    if not isinstance(x, SelectedRows):
        raise DTypeError(f"expected a SelectedRows, got {type(x).__name__}")
    return get_tensor(x)


def embedding_grad(
    grad: Tensor, index: Tensor, height: int, padding_idx: int | None = None
) -> SelectedRows:
    """The gradient of `embedding` for a weight of `height` rows, with duplicates merged."""
    require(
        grad.shape[:-1] == index.shape and grad.ndim,
        f"embedding_grad: a gradient of {grad.shape} does not suit ids of {index.shape}",
    )
    rows, values = index.reshape(-1), grad.reshape(index.numel, grad.shape[-1])
    if padding_idx is not None:
        kept = tensor(np.flatnonzero(rows.numpy() != padding_idx % height), grad.place)
        rows, values = index_select(rows, 0, kept), index_select(values, 0, kept)
    return merge_rows(SelectedRows(rows, values, height))


def merge_rows(x: SelectedRows) -> SelectedRows:
    """Each row once, in ascending order, with its duplicates added up. Reads the row ids."""
    values = _check(x)
    rows, slots = np.unique(x.rows.numpy().astype(np.int64), return_inverse=True)
    if rows.size and not 0 <= rows[0] <= rows[-1] < x.height:
        raise OutOfRangeError(f"rows {rows[0]} to {rows[-1]} do not fit a height of {x.height}")
    wide = values.dtype.compute
    totals = zeros((len(rows), *values.shape[1:]), wide, values.place)
    index_add_(totals, 0, tensor(slots, values.place), values.astype(wide))
    return SelectedRows(tensor(rows, values.place), totals.astype(values.dtype), x.height)


def to_dense(x: SelectedRows) -> Tensor:
    """The whole table, with zeros in the rows that are not selected."""
    merged = merge_rows(x)
    values = merged.tensor
    return index_copy_(zeros(x.shape, values.dtype, values.place), 0, merged.rows, values)


def sgd_(param: Tensor, grad: Tensor | SelectedRows, lr: float) -> Tensor:
    """param -= lr * grad, in place. A SelectedRows gradient touches only its rows."""
    require(param.shape == grad.shape, f"sgd_: the shapes {param.shape} and {grad.shape} differ")
    if not isinstance(grad, SelectedRows):
        return sub(param, grad, alpha=lr, out=param)
    merged = merge_rows(grad)
    rows = _take_rows(param, merged.rows)
    sub(rows, merged.tensor.to(rows.place), alpha=lr, out=rows)
    if _indexes_on_device(param):
        return index_copy_(param, 0, merged.rows, rows)
    for slot, row in enumerate(merged.rows.tolist()):
        copy_(param[row], rows[slot])
    return param


def take_rows(table: Tensor, rows: Tensor) -> Tensor:
    """Some rows of a table, on its place. No other row is moved, whatever kernels it lacks."""
    return _take_rows(table, rows).to(table.place)


def _take_rows(table: Tensor, rows: Tensor) -> Tensor:
    if _indexes_on_device(table):
        return index_select(table, 0, rows)
    # Falling back would carry the whole table to the host, so move the rows one by one.
    taken = empty((len(rows), *table.shape[1:]), table.dtype)
    for slot, row in enumerate(rows.tolist()):
        copy_(taken[slot], table[row])
    return taken


def _indexes_on_device(table: Tensor) -> bool:
    """Whether gather and scatter reach `table` where it lies, with no copy of it."""
    index = empty((1,) * table.ndim, "int64", table.place).expand(1, *table.shape[1:])
    calls = [explain(gather, table, 0, index), explain(scatter_, table, 0, index, table[:1])]
    return all(name != "x" for call in calls for name, _ in call.transforms)
