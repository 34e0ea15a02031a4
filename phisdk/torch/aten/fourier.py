"""Fourier transforms on pairs of real tensors, so that a device needs no complex dtype."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from phisdk.torch.aten._table import decline_unless, decomposes

Pair = tuple[Tensor, Tensor]

_DIRECT = 64
"""Up to this length, a transform is one product with its matrix."""
_LARGEST_PRIME = 2048


def _joined(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack([real, imaginary], -1).contiguous())


def _parts(x: Tensor) -> Pair:
    real, imaginary = torch.view_as_real(x).unbind(-1)
    return real, imaginary


def _roots(rows: int, columns: int, period: int, sign: int, like: Tensor) -> Pair:
    """exp(sign * 2 pi i * row * column / period)."""
    down, across = (torch.arange(n, device=like.device) for n in (rows, columns))
    # Reduced as integers to half a turn either way, where a float angle is most exact.
    steps = (down[:, None] * across + period // 2) % period - period // 2
    angle = steps.to(like.dtype) * (sign * 2 * math.pi / period)
    return angle.cos(), angle.sin().masked_fill(2 * steps == -period, 0)


def _transform_rows(real: Tensor, imaginary: Tensor, sign: int) -> Pair:
    """Cooley and Tukey's split of a length into two factors, down to matrix products."""
    length = real.shape[-1]
    factor = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    if length <= _DIRECT or factor == 1:
        decline_unless(length <= _LARGEST_PRIME, f"a length has the large prime factor {length}")
        cos, sin = _roots(length, length, length, sign, real)
        return real @ cos - imaginary @ sin, real @ sin + imaginary @ cos
    real, imaginary = (t.unflatten(-1, (factor, length // factor)).mT for t in (real, imaginary))
    real, imaginary = (t.mT for t in _transform_rows(real, imaginary, sign))
    cos, sin = _roots(factor, length // factor, length, sign, real)
    turned = real * cos - imaginary * sin, real * sin + imaginary * cos
    real, imaginary = (t.mT.flatten(-2) for t in _transform_rows(*turned, sign))
    return real, imaginary


def _transform(pair: Pair, dims: Sequence[int], sign: int, normalization: int) -> Pair:
    """`normalization` divides by 1, the square root of the size, or the size."""
    real, imaginary = pair
    decline_unless(real.dtype in (torch.float32, torch.float64), f"the parts are {real.dtype}")
    decline_unless(real.numel() and dims, "there is nothing to transform")
    for dim in dims:
        rows = _transform_rows(real.movedim(dim, -1), imaginary.movedim(dim, -1), sign)
        scale = real.shape[dim] ** (-normalization / 2)
        real, imaginary = (t.movedim(-1, dim) * scale for t in rows)
    return real, imaginary


@decomposes("_fft_c2c")
def complex_to_complex(x: Tensor, dims: Sequence[int], normalization: int, forward: bool) -> Tensor:
    return _joined(*_transform(_parts(x), dims, -1 if forward else 1, normalization))


@decomposes("_fft_r2c")
def real_to_complex(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    pair = _transform((x, torch.zeros_like(x)), dims, -1, normalization)
    length = x.shape[dims[-1]]
    return _joined(*(t.narrow(dims[-1], 0, length // 2 + 1 if onesided else length) for t in pair))


@decomposes("_fft_c2r")
def complex_to_real(x: Tensor, dims: Sequence[int], normalization: int, length: int) -> Tensor:
    *others, last = dims
    pair = _transform(_parts(x), others, 1, normalization) if others else _parts(x)
    real, imaginary = (t.narrow(last, 0, length // 2 + 1) for t in pair)
    # The other half of a real signal's spectrum is the mirror image's conjugate.
    mirrored = [t.narrow(last, 1, (length - 1) // 2).flip(last) for t in (real, -imaginary)]
    whole = torch.cat([real, mirrored[0]], last), torch.cat([imaginary, mirrored[1]], last)
    return _transform(whole, [last], 1, normalization)[0].contiguous()
