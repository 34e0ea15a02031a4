"""Arithmetic on shapes and strides. Strides count elements and are never negative."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from phisdk.core.errors import InvalidArgumentError, LimitError, OutOfRangeError

Shape = tuple[int, ...]

MAX_RANK = 64
MAX_ELEMENTS = 2**48


def check_shape(shape: Shape) -> None:
    if len(shape) > MAX_RANK:
        raise LimitError(f"rank {len(shape)} is above the limit of {MAX_RANK}")
    if shape and min(shape) < 0:
        raise InvalidArgumentError(f"shape {shape} has a negative dimension")
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise LimitError(f"shape {shape} is above the limit of 2**48 elements")


def wrap_dim(dim: int, rank: int) -> int:
    """`dim` counted from the front. A 0-d tensor accepts 0 and -1, as in PyTorch."""
    size = max(rank, 1)
    if not -size <= dim < size:
        raise OutOfRangeError(
            f"Dimension out of range (expected to be in range of [{-size}, {size - 1}], "
            f"but got {dim})"
        )
    return dim % size


def strides_in_order(shape: Shape, order: Iterable[int]) -> Shape:
    """Dense strides that lay the dimensions out in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(tuple(order)):
        strides[dim] = step
        step *= shape[dim] or 1
    return tuple(strides)


def contiguous_strides(shape: Shape) -> Shape:
    return strides_in_order(shape, range(len(shape)))


def same_strides(shape: Shape, a: Shape, b: Shape) -> bool:
    """Whether both address the same elements. Strides of unit dimensions never matter."""
    return (
        a == b or 0 in shape or all(n == 1 or p == q for n, p, q in zip(shape, a, b, strict=True))
    )


def memory_order(shape: Shape, *operands: Shape) -> Shape:
    """Dimensions from outermost to innermost, as PyTorch orders an elementwise result.

    The first operand's strides that tell two dimensions apart decide; zero strides abstain.
    """

    def is_outer(a: int, b: int) -> int:
        for strides in operands:
            if strides[a] and strides[b]:
                if strides[a] != strides[b]:
                    return 1 if strides[a] > strides[b] else -1
                if shape[a] > shape[b]:
                    return 1
        return 0

    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for other in reversed(range(start)):
            verdict = is_outer(order[other], order[moving])
            if verdict < 0:
                break
            if verdict > 0:
                order[other], order[moving] = order[moving], order[other]
                moving = other
    return tuple(reversed(order))


def broadcast_shapes(*shapes: Sequence[int]) -> Shape:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size not in (1, result[dim]):
                raise InvalidArgumentError(
                    f"The size of tensor a ({result[dim]}) must match the size of tensor b "
                    f"({size}) at non-singleton dimension {dim}"
                )
    return tuple(result)


def broadcast_strides(shape: Shape, strides: Shape, target: Shape) -> Shape:
    """Strides that read a tensor of `shape` as one of `target`."""
    lead = len(target) - len(shape)
    if lead < 0 or any(n not in (1, want) for n, want in zip(shape, target[lead:], strict=True)):
        raise InvalidArgumentError(f"shape {shape} cannot be expanded to {target}")
    tail = zip(shape, strides, target[lead:], strict=True)
    return (0,) * lead + tuple(stride if n == want else 0 for n, stride, want in tail)


def collapse(shape: Sequence[int], *operands: Sequence[int]) -> tuple[Shape, list[Shape]]:
    """Drop unit dimensions and merge the neighbours that every operand walks as one."""
    sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in operands]
    for dim, size in enumerate(shape):
        if size == 1:
            continue
        pairs = list(zip(merged, operands, strict=True))
        if sizes and all(kept[-1] == strides[dim] * size for kept, strides in pairs):
            sizes[-1] *= size
            for kept, strides in pairs:
                kept[-1] = strides[dim]
        else:
            sizes.append(size)
            for kept, strides in pairs:
                kept.append(strides[dim])
    return tuple(sizes), [tuple(kept) for kept in merged]


def reshaped_strides(shape: Shape, strides: Shape, target: Shape) -> Shape | None:
    """Strides that show the same elements as `target`, or None if that needs a copy."""
    if 0 in shape:
        return strides if shape == target else contiguous_strides(target)
    sizes, (steps,) = collapse(shape, strides)
    runs = list(zip(sizes, steps, strict=True))
    result, left, step = [], 1, 1
    for size in reversed(target):
        if left == 1 and size != 1:
            left, step = runs.pop()
        if left % size:
            return None
        result.append(step)
        left, step = left // size, step * size
    return tuple(reversed(result))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def floor_power_of_two(n: int) -> int:
    """At least 1."""
    return 1 << max(n.bit_length() - 1, 0)
