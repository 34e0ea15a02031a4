"""Layouts: a kernel's demand on strides, or a plugin's private format."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from phisdk.core.errors import InvalidArgumentError
from phisdk.core.shapes import Shape, strides_in_order


class DataLayout(enum.Enum):
    """An order in memory. Shapes are always logical (N, C, H, W), whatever the layout."""

    NCHW = "NCHW"
    """Dense and row-major, at any rank."""
    NHWC = "NHWC"
    """Dense with the channel, dimension 1, innermost. Ranks below 3 are row-major."""
    ANY = "ANY"
    """Any strides at all."""

    @classmethod
    def _missing_(cls, value: object) -> DataLayout:
        found = cls.__members__.get(str(value).strip().upper())
        if found is None:
            raise InvalidArgumentError(f"unknown layout {value!r}; use NCHW, NHWC or ANY")
        return found

    def strides(self, shape: Shape) -> Shape:
        """Dense strides for `shape` in this layout."""
        rank = len(shape)
        channels_last = self is DataLayout.NHWC and rank >= 3
        return strides_in_order(shape, (0, *range(2, rank), 1) if channels_last else range(rank))

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class BlockedFormat:
    """A plugin's private arrangement of a tensor's elements. Users never see one.

    `pack(array)` gives the array to store, of any shape; `unpack(packed, shape)` undoes it.
    Both run on the host.
    """

    name: str
    pack: Callable[[NDArray[Any]], NDArray[Any]]
    unpack: Callable[[NDArray[Any], Shape], NDArray[Any]]
