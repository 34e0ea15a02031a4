"""Casts of narrow floats by integer arithmetic, for which NumPy has vector code."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from phisdk.plugin import DataType
from phisdk_cpu.arrays import FEW, Array


def _from_bfloat16(x: Array) -> Array:
    bits = x.view(np.uint16).astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)


def _from_float16(x: Array) -> Array:
    bits = x.view(np.int16).astype(np.int32)
    bits <<= 13
    bits &= ~0x70000000  # The copies of the sign that landed in the exponent.
    wide = bits.view(np.float32)
    wide *= 2.0**112  # The difference between the exponents' biases.
    finite = wide.min() > -(2**16) and wide.max() < 2**16
    return wide if finite else x.astype(np.float32)


def _to_bfloat16(x: Array) -> Array:
    if np.isnan(x.max()):
        return x.astype(DataType.bfloat16.numpy)
    bits = x.view(np.uint32) >> 16
    bits &= 1  # Ties round to even.
    bits += 0x7FFF
    bits += x.view(np.uint32)
    bits >>= 16
    return bits.astype(np.uint16).view(DataType.bfloat16.numpy)


BY_BITS = {
    (DataType.bfloat16, DataType.float32): _from_bfloat16,
    (DataType.float16, DataType.float32): _from_float16,
    (DataType.float32, DataType.bfloat16): _to_bfloat16,
}


def is_plain(source: DataType, target: DataType, count: int) -> bool:
    """Whether assigning is the way to cast `count` elements."""
    drops_imaginary = source.is_complex and not (target.is_complex or target is DataType.bool)
    return not drops_imaginary and not (count > 4 * FEW and (source, target) in BY_BITS)


def caster(source: DataType, target: DataType, count: int) -> Callable[[Array], Array]:
    """A function to a new array with the same order in memory."""
    dtype = target.numpy
    if is_plain(source, target, count):
        return lambda x: x.astype(dtype)
    return BY_BITS.get((source, target), lambda x: x.real.astype(dtype))
