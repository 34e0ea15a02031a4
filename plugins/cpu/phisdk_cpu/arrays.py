"""What every kernel needs of NumPy: silence, and work cut into blocks that stay in the cache."""

from __future__ import annotations

import contextvars
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from phisdk.plugin import Launch

Array: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
Cut: TypeAlias = tuple[slice, ...]

BLOCK = 1 << 16
"""Elements in a block: a few float32 temporaries of this size fit a core's second-level cache."""
FEW = 1 << 11
"""Up to this many elements, the number of NumPy calls matters more than what they do."""

_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")
# NumPy copies broadcast rows that are shorter than its buffer, which halves the speed of long ones.
_QUIET.run(np.setbufsize, 1024)
quiet_context = _QUIET.copy
"""Overflow and NaN are results, not warnings. Entering a copy is far cheaper than `errstate`."""


def quietly(launch: Callable[..., Any]) -> Launch:
    return lambda *data: quiet_context().run(launch, *data)


def block_shape(shape: Shape, budget: int, least: Sequence[int] = ()) -> Shape:
    """Blocks of about `budget` elements that tile `shape` evenly, outer dimensions cut first.

    No dimension is cut below its size in `least`.
    """
    block = list(shape)
    for dim, size in enumerate(shape):
        most = max(budget * size // math.prod(block), least[dim] if least else 1)
        block[dim] = math.ceil(size / math.ceil(size / most))
    return tuple(block)


def pieces(shape: Shape, block: Shape) -> list[list[slice]]:
    """Along each dimension, the slice of each block."""
    return [
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, block, strict=True)
    ]


def cuts(shape: Shape, block: Shape) -> Iterator[Cut]:
    return itertools.product(*pieces(shape, block))


def cut_of(shape: Shape, cut: Cut) -> Cut:
    """`cut` for an array of `shape`, whose unit dimensions broadcast."""
    return tuple([part if n > 1 else slice(None) for n, part in zip(shape, cut, strict=False)])
