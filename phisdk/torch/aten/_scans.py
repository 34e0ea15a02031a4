"""Scans by doubling, for the combinations that no primitive offers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from phisdk import ops
from phisdk.core.tensor import Tensor


def scan(combine: Callable[..., Any], *rows: Tensor) -> list[Tensor]:
    """Running combinations along the last dimension, in a logarithmic number of steps.

    `combine` is the body of a `fused` op. It takes the earlier element of each of `rows`, then the
    later ones, and gives a tuple like either.
    """
    done, reach = [ops.copy(t) for t in rows], 1
    while reach < done[0].shape[-1]:
        earlier, later = [t[..., :-reach] for t in done], [t[..., reach:] for t in done]
        merged = ops.fused(combine, *earlier, *later, outputs=len(rows))
        for target, source in zip(later, merged if len(rows) > 1 else [merged], strict=True):
            ops.copy_(target, source)
        reach *= 2
    return done
