"""A tensor argument described in a few words, so that a whole case prints as a short script."""

from __future__ import annotations

from dataclasses import MISSING, dataclass, fields
from typing import Any

import numpy as np

from phisdk.core.device import Bytes, host_view
from phisdk.core.dtype import DataType
from phisdk.core.errors import InvalidArgumentError
from phisdk.core.layout import DataLayout
from phisdk.core.meta import TensorMeta
from phisdk.core.place import CPU, Place
from phisdk.core.shapes import Shape, contiguous_strides, strides_in_order
from phisdk.core.tensor import Tensor
from phisdk.dispatch.discovery import get_runtime
from phisdk.dispatch.samples import Data
from phisdk.testing.guards import GUARD, MARGIN, POISON, download
from phisdk.tools.closeness import Array

LAYOUTS = ("dense", "shifted", "transposed", "channels_last", "gapped", "expanded")
_ODD_OFFSET = 33


@dataclass(frozen=True, repr=False)
class Given(Data):
    """A tensor of random values in [low, high), or of `values` repeated to fill it."""

    dtype: Any = "float32"
    values: tuple[Any, ...] = ()
    nan_at: int | None = None
    """The row-major position of one NaN."""
    layout: str = "dense"
    seed: int = 0

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            raise InvalidArgumentError(f"layout {self.layout!r} is not one of {', '.join(LAYOUTS)}")
        object.__setattr__(self, "dtype", DataType(self.dtype))
        object.__setattr__(self, "shape", tuple(self.shape))

    def array(self) -> Array:
        if self.values:
            with np.errstate(all="ignore"):
                made = np.resize(np.array(self.values).astype(self.dtype.numpy), self.shape)
        else:
            made = self.draw(self.dtype, np.random.default_rng(self.seed))
        if self.nan_at is not None:
            made.flat[self.nan_at] = np.nan
        if self.layout == "expanded" and self.shape:
            made[...] = made[:1]
        return made

    def meta(self, place: Place = CPU) -> TensorMeta:
        return TensorMeta(place, self.dtype, self.shape, self._strides())

    def _strides(self) -> Shape:
        shape = self.shape
        match self.layout:
            case "transposed":
                return strides_in_order(shape, reversed(range(len(shape))))
            case "channels_last":
                return DataLayout.NHWC.strides(shape)
            case "gapped":
                return tuple(2 * step for step in contiguous_strides(tuple(n + 1 for n in shape)))
            case "expanded" if shape:
                return (0, *contiguous_strides(shape[1:]))
        return contiguous_strides(shape)

    def on(self, place: str | Place) -> Tensor:
        """This tensor on a device, exactly as the kit passes it."""
        return Placed(self, Place(place)).tensor

    def __repr__(self) -> str:
        options = [
            f", {field.name}={getattr(self, field.name)!r}"
            for field in fields(self)
            if field.name != "dtype" and field.default not in (MISSING, getattr(self, field.name))
        ]
        return f"Given({self.shape}, dtype={self.dtype.name!r}{''.join(options)})"


class Placed:
    """A `Given` in device memory, with known bytes around it and in its gaps."""

    def __init__(self, given: Given, place: Place, written: bool = False) -> None:
        meta, size = given.meta(place), given.dtype.itemsize
        offset = _ODD_OFFSET if given.layout in ("shifted", "gapped") else 0
        self.values = given.array()
        # Two fills, so that copying from beyond an input to beyond an output shows.
        fill = GUARD if written else POISON
        self.image: Bytes = np.full((offset + meta.span) * size + MARGIN, fill, np.uint8)
        host_view(self.image, meta, offset)[...] = self.values
        runtime = get_runtime(place)
        storage = runtime.allocate(len(self.image))
        runtime.write(storage.handle, 0, self.image, owned=True)
        self.tensor, self.written = Tensor(meta, storage, offset), written

    def damage(self) -> str:
        """What changed in this memory that should not have; empty if nothing did."""
        tensor = self.tensor
        found = download(tensor.storage, 0, len(self.image))
        if found.tobytes() == self.image.tobytes():
            return ""
        inside = host_view(found, tensor.meta, tensor.offset)
        if not self.written and inside.tobytes() != self.values.tobytes():
            return "was changed, though the op only reads it"
        inside[...] = self.values
        stray = np.flatnonzero(found != self.image)
        if not stray.size:
            return ""
        return f"has a stray write at byte {stray[0] - tensor.byte_offset:+} from its first element"
