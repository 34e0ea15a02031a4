"""Embeddings, bags of them, and their backward passes."""

from __future__ import annotations

from typing import Any

import torch

from phisdk import ops
from phisdk.core.tensor import Tensor
from phisdk.ops._declare import require
from phisdk.torch.aten._arguments import floats_only, same_dtype, widened
from phisdk.torch.aten._table import decline_unless, decomposes, lowers
from phisdk.torch.aten.indexing import checked
from phisdk.torch.aten.scattering import index_reduce_, tally

_SUM, _MEAN, _MAX = range(3)


@lowers("embedding")
def embedding(weight: Tensor, index: Tensor, *for_backward: Any) -> Tensor:
    return ops.embedding(checked(index), weight)


@lowers("embedding_dense_backward")
def embedding_backward(
    grad: Tensor, index: Tensor, rows: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    if scale_grad_by_freq:
        grad = grad / ops.embedding(index, tally(index, rows)[:, None])
    return ops.embedding_backward(
        grad.reshape(*index.shape, grad.shape[-1]), index, rows, padding_idx
    )


@lowers("embedding_renorm_")
def embedding_renorm_(weight: Tensor, index: Tensor, limit: float, order: float) -> Tensor:
    rows = ops.embedding(checked(index).reshape(-1), weight)
    norms = ops.vector_norm(widened(rows), order, 1, True)
    shrunk = rows * ops.where(norms > limit, limit / (norms + 1e-7), 1)
    return ops.index_copy_(weight, 0, index.reshape(-1), shrunk.astype(weight.dtype))


@lowers("_embedding_bag _embedding_bag_forward_only", reads_data=True)
def embedding_bag(
    weight: Tensor,
    index: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    scales: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, ...]:
    floats_only(weight)
    same_dtype(weight, scales)
    decline_unless(index.ndim == offsets.ndim == 1 and offsets.numel, "there are no offsets")
    starts, bags = checked(offsets).tolist(), len(offsets) - include_last_offset
    ends_well = starts[-1] == len(index) or not include_last_offset
    decline_unless(starts[0] == 0 and starts == sorted(starts) and ends_well, "the offsets are odd")
    require(starts[-1] <= len(index), "the last offset is past the end of the input")
    require(scales is None or (mode == _SUM and scales.shape == index.shape), "bad sample weights")
    owners = ops.cumsum(tally(offsets[:bags], len(index) + 1)[:-1], 0) - 1
    # Padding goes to one more bag, which is then dropped.
    slots = ops.masked_fill(owners, index == padding_idx, bags)
    sizes, rows = tally(slots, bags + 1), widened(ops.embedding(checked(index), weight))
    out = ops.zeros((bags + 1, weight.shape[1]), rows.dtype, rows.place)
    if mode == _MAX:
        index_reduce_(out, 0, slots, rows, "amax", include_self=False)
        order = ops.iota(len(index), index.place)[:, None]
        order = ops.where(rows == ops.embedding(slots, out), order, len(index))
        firsts = index_reduce_(
            ops.full(out.shape, len(index), None, out.place), 0, slots, order, "amin"
        )
        winners = ops.index(ops.pad(index, (0, 1)), [firsts[:-1]])
    else:
        ops.index_add_(out, 0, slots, rows if scales is None else rows * scales[:, None])
        out = out / ops.clamp(sizes, 1)[:, None] if mode == _MEAN else out
        winners = sizes[:-1]
    saved = (ops.copy(t, index.dtype) for t in (owners, sizes[:-1], winners))
    return ops.copy(out[:-1], weight.dtype), *saved


@lowers("_embedding_bag_dense_backward")
def embedding_bag_backward(grad: Tensor, index: Tensor, owners: Tensor, *saved: Any) -> Tensor:
    sizes, winners, rows, scale_grad_by_freq, mode, scales, *padding = saved
    decline_unless(owners.shape == index.shape and not scale_grad_by_freq, "PyTorch made the bags")
    if mode == _MAX:
        out = ops.zeros((rows, grad.shape[1]), grad.dtype, grad.place)
        return ops.scatter_(out, 0, winners, ops.masked_fill(grad, sizes[:, None] == 0, 0), True)
    shares = grad / ops.clamp(sizes[: len(grad)], 1)[:, None] if mode == _MEAN else grad
    shares = ops.embedding(owners, shares)
    shares = shares if scales is None else shares * scales[:, None]
    return ops.embedding_backward(shares, index, rows, *padding)


@lowers("_embedding_bag_backward")
def any_embedding_bag_backward(grad: Tensor, index: Tensor, _: Tensor, *saved: Any) -> Tensor:
    decline_unless(not saved[6], "the gradient is sparse")
    return embedding_bag_backward(grad, index, *saved[:6], *saved[7:])


@decomposes("_embedding_bag_backward")
def sparse_embedding_bag_backward(grad: Any, index: Any, offsets: Any, *saved: Any) -> Any:
    owners, sizes, _, rows, scale_grad_by_freq, mode, sparse, *rest = saved
    if not sparse or owners.shape != index.shape:
        return NotImplemented
    return torch.ops.aten._embedding_bag_sparse_backward(
        grad, index, offsets, owners, sizes, rows, scale_grad_by_freq, mode, *rest
    )


@lowers("_embedding_bag_per_sample_weights_backward")
def sample_weights_backward(grad: Tensor, weight: Tensor, index: Tensor, *saved: Any) -> Tensor:
    _, owners, _, padding_idx, *_ = *saved, -1
    decline_unless(owners.shape == index.shape, "PyTorch made the bags")
    products = widened(ops.embedding(owners, grad)) * ops.embedding(index, weight)
    return ops.masked_fill(ops.sum(products, 1), index == padding_idx, 0).astype(grad.dtype)
