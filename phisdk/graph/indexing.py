"""Following one view's elements into another arrangement of the same positions."""

from __future__ import annotations

from functools import lru_cache
from operator import mul

from phisdk.core.shapes import Shape, collapse
from phisdk.graph.program import Value


@lru_cache(maxsize=16384)
def recast(
    shape: Shape, strides: Shape, offset: int, space: Shape, own: Shape, other: Shape
) -> tuple[Shape, int] | None:
    """A view of a tensor that has `own` strides over `space`, as one of a tensor with `other`.

    Gives the strides and offset that reach the same positions, or None if none do.
    """
    dims = sorted((d for d, size in enumerate(space) if size > 1), key=lambda d: -own[d])
    if 0 in shape or 0 in space or any(other[dim] and not own[dim] for dim in dims):
        return None
    dims = [dim for dim in dims if own[dim]]
    sizes, (steps, new_steps) = collapse(*([x[d] for d in dims] for x in (space, own, other)))

    def coordinates(distance: int) -> list[int] | None:
        found = []
        for step in steps:
            count, distance = divmod(distance, step)
            found.append(count)
        return None if distance else found

    first = reach = coordinates(offset)
    if first is None or reach is None or offset < 0:
        return None
    result = []
    for size, stride in zip(shape, strides, strict=True):
        move = coordinates(stride if size > 1 else 0)
        if move is None:
            return None
        reach = [far + count * (size - 1) for far, count in zip(reach, move, strict=True)]
        result.append(sum(map(mul, move, new_steps)))
    if any(far >= size for far, size in zip(reach, sizes, strict=True)):
        return None
    return tuple(result), sum(map(mul, first, new_steps))


def followed(view: Value, whole: Value, other: Value) -> Value | None:
    """The elements that `view` shows of `whole`, in `other`, which has the shape of `whole`."""
    mine, theirs = view.meta, other.meta
    if mine.dtype is not whole.meta.dtype:
        return None
    shift = view.offset - whole.offset
    if whole.meta.has_strides(theirs.strides) and whole.meta.is_dense:
        if shift < 0 or shift + mine.span > theirs.numel:
            return None
        return Value(other.buffer, theirs.view(mine.shape, mine.strides), other.offset + shift)
    found = recast(
        mine.shape, mine.strides, shift, theirs.shape, whole.meta.strides, theirs.strides
    )
    if found is None:
        return None
    return Value(other.buffer, theirs.view(mine.shape, found[0]), other.offset + found[1])


def shows_all(view: Value, whole: Value) -> bool:
    """Whether `view` shows each element of a dense `whole` once."""
    same = view.meta.numel == whole.meta.numel and view.meta.dtype is whole.meta.dtype
    return same and view.meta.is_dense and view.offset == whole.offset


def compact(value: Value) -> Value:
    """`value` with size 1 along the dimensions that it is broadcast over."""
    meta = value.meta
    if 0 not in meta.strides:
        return value
    sizes = (
        size if step else min(size, 1) for size, step in zip(meta.shape, meta.strides, strict=True)
    )
    return value.seen_as(meta.view(tuple(sizes), meta.strides))
