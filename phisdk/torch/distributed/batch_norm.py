"""The steps of `nn.SyncBatchNorm` between its collectives. PyTorch has no CPU kernels for them."""

from __future__ import annotations

import torch
from torch import Tensor

aten = torch.ops.aten


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _channels_last(x: Tensor) -> Tensor:
    return _wide(x).movedim(1, -1)


def _restored(result: Tensor, like: Tensor) -> Tensor:
    return result.movedim(-1, 1).to(like.dtype)


def local_statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_channels_last(x), tuple(range(x.ndim - 1)), correction=0)
    return mean, (variance + eps).rsqrt()


def merge_statistics(
    x: Tensor,
    means: Tensor,
    inverse_stds: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """From one row of statistics for each rank."""
    counts = _wide(counts)[:, None]
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    spreads = (inverse_stds**-2 - eps + (means - mean) ** 2).where(counts > 0, 0)
    squares = (spreads * counts).sum(0)
    for running, value in ((running_mean, mean), (running_variance, squares / (total - 1))):
        if running is not None:
            running.copy_((1 - momentum) * _wide(running) + momentum * value)
    return mean, (squares / total + eps).rsqrt()


def normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    inverse_std: Tensor,
    _: float,
) -> Tensor:
    result = (_channels_last(x) - mean) * (inverse_std if weight is None else inverse_std * weight)
    return _restored(result if bias is None else result + bias, x)


def local_gradient_sums(
    grad: Tensor, x: Tensor, mean: Tensor, inverse_std: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, ...]:
    grad, others = _channels_last(grad), tuple(range(x.ndim - 1))
    plain, centred = grad.sum(others), (grad * (_channels_last(x) - mean)).sum(others)
    dtype = (mean if weight is None else weight).dtype
    return plain, centred, (centred * inverse_std).to(dtype), plain.to(dtype, copy=True)


def input_gradient(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    weight: Tensor | None,
    plain: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    shared = (plain + (_channels_last(x) - mean) * centred * inverse_std**2) / counts.sum()
    scale = inverse_std if weight is None else inverse_std * weight
    return _restored((_channels_last(grad) - shared) * scale, x)


KERNELS = {
    aten.batch_norm_stats.default: local_statistics,
    aten.batch_norm_gather_stats_with_counts.default: merge_statistics,
    aten.batch_norm_elemt.default: normalize,
    aten.batch_norm_backward_reduce.default: local_gradient_sums,
    aten.batch_norm_backward_elemt.default: input_gradient,
}
