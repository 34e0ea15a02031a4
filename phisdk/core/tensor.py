"""A tensor is a strided view of a storage."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from phisdk.core import views
from phisdk.core.dtype import DataType
from phisdk.core.errors import DTypeError, InvalidArgumentError, OutOfRangeError, PreconditionError
from phisdk.core.layout import DataLayout
from phisdk.core.locks import fork_safe_lock
from phisdk.core.meta import TensorMeta
from phisdk.core.place import CPU, Place
from phisdk.core.runtime import HOST, Runtime
from phisdk.core.shapes import Shape, wrap_dim
from phisdk.core.storage import Storage
from phisdk.core.transfer import move


def _field(name: str) -> Any:
    return property(operator.attrgetter(f"meta.{name}"))


def _operator(name: str, *, swapped: bool = False) -> Callable[..., Tensor]:
    if swapped:
        return lambda self, other: getattr(self.ops, name)(other, self)
    return lambda self, *other: getattr(self.ops, name)(self, *other)


def _integers(values: Sequence[Any]) -> Shape:
    """Accept both `f(2, 3)` and `f((2, 3))`."""
    if len(values) == 1 and isinstance(values[0], (tuple, list)):
        values = values[0]
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise DTypeError(f"expected integers, got {tuple(values)}") from None


class Tensor:
    """A `TensorMeta` and an offset, in elements, into a `Storage`.

    On an `ArrayDevice`, `array` is the library's array for this view; elsewhere it is None.
    """

    # A kernel's fresh array has a `Runtime` in `_storage`: most never need a Storage object.
    __slots__ = ("_storage", "array", "meta", "offset")
    meta: TensorMeta
    offset: int
    array: Any
    _storage: Storage | Runtime

    ops: ClassVar[Any]
    """`phisdk.ops`, which binds itself here because it is built on this class."""

    place: Place = _field("place")
    dtype: DataType = _field("dtype")
    shape: Shape = _field("shape")
    strides: Shape = _field("strides")
    ndim: int = _field("ndim")
    numel: int = _field("numel")
    nbytes: int = _field("nbytes")
    layout: DataLayout = _field("layout")
    is_contiguous: bool = _field("is_contiguous")

    def __init__(self, meta: TensorMeta, storage: Storage, offset: int = 0) -> None:
        self.meta, self._storage, self.offset = meta, storage, offset
        arrays = storage.runtime.arrays
        if arrays is None or storage.handle is None:
            self.array = None
        else:
            self.array = arrays.view(storage.handle, meta, offset)

    @classmethod
    def allocate(cls, meta: TensorMeta, runtime: Runtime) -> Tensor:
        return cls(meta, runtime.allocate(meta.span * meta.dtype.itemsize))

    @classmethod
    def placeholder(cls, meta: TensorMeta, runtime: Runtime) -> Tensor:
        """An uninitialised tensor: metadata and a storage of its own, but no memory."""
        return cls(meta, Storage(runtime, None, meta.span * meta.dtype.itemsize))

    @property
    def storage(self) -> Storage:
        storage = self._storage
        return storage if isinstance(storage, Storage) else self._make_storage()

    def _make_storage(self) -> Storage:
        with _MAKING_STORAGE:
            runtime = self._storage
            if isinstance(runtime, Storage):
                return runtime
            assert runtime.arrays
            handle = runtime.arrays.handle_of(self.array)
            self._storage = Storage(runtime, handle, self.meta.nbytes, runtime is HOST)
            return self._storage

    @property
    def handle(self) -> Any:
        """What the device's `alloc` returned. The data starts `byte_offset` bytes in."""
        return self.storage.handle

    @property
    def byte_offset(self) -> int:
        return self.offset * self.meta.dtype.itemsize

    @property
    def is_initialized(self) -> bool:
        return self.array is not None or self.storage.handle is not None

    # Views

    def with_meta(self, meta: TensorMeta, shift: int = 0) -> Tensor:
        """Another view of this storage, unchecked."""
        storage = self._storage
        if not isinstance(storage, Storage):
            storage = self._make_storage()
        return Tensor(meta, storage, self.offset + shift)

    def as_strided(
        self, shape: Sequence[int], strides: Sequence[int], offset: int | None = None
    ) -> Tensor:
        meta = views.strided(self.meta, _integers([shape]), _integers([strides]))
        offset = self.offset if offset is None else offset
        needed = (offset + meta.span) * meta.dtype.itemsize
        if offset < 0 or (meta.numel and needed > self.storage.nbytes):
            raise OutOfRangeError(
                f"{meta} at offset {offset} lies outside a storage of {self.storage.nbytes} bytes"
            )
        return Tensor(meta, self.storage, offset)

    def reshape(self, *shape: Any) -> Tensor:
        """A view where the strides allow it, else a copy."""
        meta = views.reshape(self.meta, _integers(shape))
        return self.contiguous().reshape(*shape) if meta is None else self.with_meta(meta)

    def view(self, *shape: Any) -> Tensor:
        meta = views.reshape(self.meta, _integers(shape))
        if meta is None:
            raise InvalidArgumentError(f"{self.meta} cannot be viewed as {shape}; use reshape")
        return self.with_meta(meta)

    def bitcast(self, dtype: Any) -> Tensor:
        return self.with_meta(views.reinterpret(self.meta, DataType(dtype)))

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        first, last = wrap_dim(start_dim, self.ndim), wrap_dim(end_dim, self.ndim) + 1
        shape = self.shape
        return self.reshape(*shape[:first], math.prod(shape[first:last]), *shape[last:])

    def permute(self, *dims: Any) -> Tensor:
        return self.with_meta(views.permute(self.meta, _integers(dims)))

    def transpose(self, first: int, second: int) -> Tensor:
        return self.with_meta(views.transpose(self.meta, first, second))

    def movedim(self, source: int, destination: int) -> Tensor:
        order = list(range(self.ndim))
        if order:
            moved = order.pop(wrap_dim(source, self.ndim))
            order.insert(wrap_dim(destination, self.ndim), moved)
        return self.permute(order)

    @property
    def T(self) -> Tensor:
        return self.permute(*reversed(range(self.ndim)))

    @property
    def mT(self) -> Tensor:
        return self.transpose(-2, -1)

    def expand(self, *shape: Any) -> Tensor:
        return self.with_meta(views.expand(self.meta, _integers(shape)))

    def unsqueeze(self, dim: int) -> Tensor:
        return self.with_meta(views.unsqueeze(self.meta, dim))

    def squeeze(self, *dims: Any) -> Tensor:
        return self.with_meta(views.squeeze(self.meta, _integers(dims)))

    def narrow(self, dim: int, start: int, length: int) -> Tensor:
        return self.with_meta(*views.narrow(self.meta, dim, start, length))

    def slice(self, dim: int, start: int | None, stop: int | None, step: int = 1) -> Tensor:
        return self.with_meta(*views.sliced(self.meta, dim, start, stop, step))

    def select(self, dim: int, index: int) -> Tensor:
        return self.with_meta(*views.select(self.meta, dim, index))

    def unfold(self, dim: int, size: int, step: int) -> Tensor:
        return self.with_meta(views.unfold(self.meta, dim, size, step))

    def __getitem__(self, key: Any) -> Tensor:
        """Integers, slices, None and `...` give a view. For tensors, use `ops.index`."""
        return self.with_meta(*views.subscript(self.meta, key))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.ops.copy_(self[key], value)

    # Copies

    def to(self, place: Any = None, dtype: Any = None) -> Tensor:
        """This tensor if it already has that place and dtype, else a copy that has."""
        same_place = place is None or Place(place) is self.meta.place
        if same_place and (dtype is None or DataType(dtype) is self.meta.dtype):
            return self
        return self.ops.copy(self, dtype, place)

    def astype(self, dtype: Any) -> Tensor:
        return self if dtype is self.meta.dtype else self.to(None, dtype)

    def contiguous(self, layout: DataLayout = DataLayout.NCHW) -> Tensor:
        if self.meta.is_contiguous if layout is DataLayout.NCHW else self.layout is layout:
            return self
        return self.ops.copy(self, layout=layout)

    def numpy(self) -> NDArray[Any]:
        """The values on the host. A tensor on `cpu` shares its memory with the result."""
        meta = self.meta
        if not self.is_initialized:
            raise PreconditionError(f"{meta} is uninitialised: it has no data to read")
        if meta.place is CPU:
            return self.array.view()
        return move(self, HOST).array if meta.span <= meta.numel else self.to(CPU).array

    def item(self) -> Any:
        if self.numel != 1:
            raise InvalidArgumentError(f"a tensor of {self.numel} elements is not a number")
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False and self.place is not CPU:
            raise InvalidArgumentError(f"a tensor on {self.place} must be copied to the host")
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._exported().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._exported().__dlpack_device__()

    def _exported(self) -> Any:
        if self.array is None:
            raise PreconditionError(f"memory on {self.place} is opaque; export .to('cpu') instead")
        self.storage.touch()
        self.storage.shared = True
        return self.array

    def __reduce__(self) -> tuple[Any, ...]:
        return self.ops.tensor, (np.array(self.numpy()), str(self.place))

    def __len__(self) -> int:
        if not self.ndim:
            raise DTypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        values = "<uninitialised>"
        if self.is_initialized:
            values = np.array2string(self.numpy(), separator=", ", prefix="Tensor(")
        return f"Tensor({values}, dtype={self.dtype}, place={self.place})"

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __floordiv__ = _operator("floor_divide")
    __rfloordiv__ = _operator("floor_divide", swapped=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", swapped=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", swapped=True)
    __iadd__, __isub__ = _operator("add_"), _operator("sub_")
    __imul__, __itruediv__ = _operator("mul_"), _operator("div_")
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __xor__, __invert__ = _operator("bitwise_xor"), _operator("bitwise_not")
    __neg__, __abs__, __matmul__ = _operator("neg"), _operator("abs"), _operator("matmul")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    # Unhashable, so that a tensor given as an attribute can never become part of a plan's key.
    __hash__ = None  # type: ignore[assignment]
    # Makes NumPy scalars defer to the reflected operators above.
    __array_priority__ = 1000


_MAKING_STORAGE = fork_safe_lock()
