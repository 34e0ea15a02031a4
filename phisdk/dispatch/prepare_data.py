"""PrepareData for callers outside dispatch, on the same transforms."""

from __future__ import annotations

from typing import Any

from phisdk.core.dtype import DataType
from phisdk.core.errors import DTypeError
from phisdk.core.layout import DataLayout
from phisdk.core.place import Place
from phisdk.core.tensor import Tensor
from phisdk.core.variables import Variable
from phisdk.dispatch.infer import check_stores
from phisdk.dispatch.kernel import ANY, Arg, KernelKey
from phisdk.dispatch.prepare import Demand, inbound
from phisdk.dispatch.transforms import apply


def prepare_data(
    value: Any,
    key: KernelKey | Arg | None = None,
    *,
    place: Any = None,
    layout: Any = None,
    dtype: Any = None,
) -> Any:
    """`value` as a kernel with this key needs it; `value` itself if it already is.

    `value` is a tensor, a LoDTensor, a SelectedRows, None, or a list of them, in which a tensor
    that appears twice is transformed once. An uninitialised tensor passes through. The keywords
    override the key's fields, and a field that is None or ANY asks for no change.
    """
    if not isinstance(key, (KernelKey, Arg, type(None))):
        raise DTypeError(f"prepare_data: the key must be a KernelKey, not {type(key).__name__}")
    key = key or Arg()
    fields: list[Any] = [key.backend, layout or key.layout, dtype or key.dtype]
    backend, layout, dtype = (None if field is ANY else field for field in fields)
    done: dict[int, Tensor] = {}

    def demand(x: Tensor) -> Demand:
        target = Place(place or backend or x.place)
        if not place and target.backend == x.place.backend and ":" not in str(backend):
            target = x.place
        order = DataLayout(layout or DataLayout.ANY)
        strides = None if order is DataLayout.ANY else order.strides(x.shape)
        wanted = Demand(target, DataType(dtype or x.dtype), x.shape, strides)
        check_stores(wanted.place, wanted.dtype)
        return wanted

    def prepare(item: Any) -> Any:
        if isinstance(item, (list, tuple)):
            return type(item)(map(prepare, item))
        if isinstance(item, Variable):
            tensor = prepare(item.tensor)
            return item if tensor is item.tensor else item.with_tensor(tensor)
        if item is not None and not isinstance(item, Tensor):
            raise DTypeError(f"prepare_data takes tensors, not {type(item).__name__}")
        if item is None or not item.is_initialized:
            return item
        if id(item) not in done:
            done[id(item)] = apply(inbound(item.meta, demand(item)), item)
        return done[id(item)]

    return prepare(value)
