"""Writes that share memory with what the same call reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import product
from typing import Any

from phisdk.core.errors import OverlapError
from phisdk.core.storage import Storage
from phisdk.core.tensor import Tensor
from phisdk.core.transfer import move
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.launcher import Runner

FEW_PAIRS = 16
"""Past this, as in an optimizer's lists, tensors are grouped by storage and not paired."""


def guard_overlap(ctx: KernelContext, run: Runner) -> Runner:
    """Refuse what PyTorch refuses. Any other input that a write could clobber is copied first."""
    count = len(ctx.inputs)
    writes = [*ctx.mutated, *range(count, count + len(ctx.outputs) * ctx.has_out)]
    reads = [slot for slot in ctx.tensors if slot not in ctx.mutated]
    if not writes or not reads:
        return run
    elementwise = ctx.op.pointwise and len(writes) == 1
    strict = ctx.op.pointwise or bool(ctx.mutated)
    has_few = len(writes) * len(reads) <= FEW_PAIRS
    few = list(product(writes, reads)) if has_few else []

    def guarded(*values: Any, pairs: Iterable[tuple[int, int]] = few) -> Any:
        for write, read in pairs:
            target, source = values[write], values[read]
            if target._storage is not source._storage or (elementwise and target is source):
                continue
            if _clobbers(ctx, target, source, elementwise, strict):
                copy = move(source, source.storage.runtime)
                values = (*values[:read], copy, *values[read + 1 :])
        return run(*values)

    def guarded_lists(*values: Any) -> Any:
        writers = defaultdict(list)
        for write in writes:
            writers[_owner(values[write])].append(write)
        sharing = [(w, read) for read in reads for w in writers.get(_owner(values[read]), ())]
        return guarded(*values, pairs=sharing)

    return guarded if has_few else guarded_lists


def _owner(tensor: Tensor) -> int:
    storage = tensor._storage
    return id(storage if isinstance(storage, Storage) else tensor)


def _clobbers(
    ctx: KernelContext, target: Tensor, source: Tensor, elementwise: bool, strict: bool
) -> bool:
    if target is not source and target._storage is ctx.runtime:
        return False  # Both are fresh arrays, of which no view exists.
    a, b = target.meta, source.meta
    (start, end), (other, other_end) = _bytes(target), _bytes(source)
    if max(start, other) >= min(end, other_end):
        return False
    if (start, end) == (other, other_end) and a.shape == b.shape and a.has_strides(b.strides):
        return not elementwise
    if strict:
        refuse_partial_overlap(ctx.op.name, target, source)
    return True


def refuse_partial_overlap(name: str, target: Tensor, source: Tensor) -> None:
    """For two views of one storage. As in PyTorch, only dense ones are known to overlap."""
    (start, end), (other, other_end) = _bytes(target), _bytes(source)
    a, b = target.meta, source.meta
    overlap = a.is_dense and b.is_dense and max(start, other) < min(end, other_end)
    if overlap and (start, end, a.strides) != (other, other_end, b.strides):
        raise OverlapError(
            f"{name}: some elements of the input tensor and the written-to tensor refer to a "
            "single memory location; clone() the input first"
        )


def _bytes(x: Tensor) -> tuple[int, int]:
    return x.byte_offset, x.byte_offset + x.meta.span * x.meta.dtype.itemsize
