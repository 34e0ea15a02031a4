"""A kernel with its grid and arguments: what a dialect binds into a launch."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

from phisdk.core.dtype import DataType
from phisdk.ir.statements import Kernel


class Slot(NamedTuple):
    """The tensor or number at this position in `launch(*outputs, *flat_inputs)`."""

    position: int


@dataclass(frozen=True, eq=False)
class Scratch:
    """Uninitialised memory that the calls of one launch share."""

    dtype: DataType
    numel: int


class Special(enum.Enum):
    ERROR_WORD = "the int32 in which kernels report an asynchronous error"


Argument = Slot | Scratch | Special | int | float


class Call(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int, int]
    arguments: dict[str, Argument]
    """For each of the kernel's buffers and scalars, by name."""
    work: int
    """Roughly how many elements each program handles."""
    warps: int = 4
    """For a compiler of tiles."""
    addressing: frozenset[str] = frozenset()
    """The integers whose divisibility would let such a compiler widen its accesses."""
