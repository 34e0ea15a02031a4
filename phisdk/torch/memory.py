"""The ATen ops that allocate, view and copy, which work for every dtype."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch

from phisdk.core.dtype import DataType
from phisdk.core.errors import InvalidArgumentError, NoKernelError
from phisdk.core.layout import DataLayout
from phisdk.core.meta import TensorMeta
from phisdk.core.place import Place
from phisdk.core.shapes import Shape, check_shape
from phisdk.core.tensor import Tensor
from phisdk.dispatch.discovery import get_runtime
from phisdk.dispatch.fallback import fall_back
from phisdk.ops import creation
from phisdk.torch import _private, host, storages
from phisdk.torch.devices import TYPE, place_of
from phisdk.torch.mirror import Mirror
from phisdk.torch.tensors import DATA_TYPES, OpaqueTensorError, over, stores, unwrap, wrap

aten = torch.ops.aten

METADATA_ONLY = (
    aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default,
    aten.view_as_real.default, aten.view_as_complex.default, aten.is_set_to.default,
)  # fmt: skip

_composite_to_copy = _private.kernel_for(aten._to_copy.default, _private.EXPLICIT)
_composite_clone = _private.kernel_for(aten.clone.default, _private.EXPLICIT)
_PRESERVING = (None, torch.preserve_format)


def empty(size: Shape, *, memory_format: Any = None, **options: Any) -> torch.Tensor:
    return empty_strided(size, storages.strides_for(size, memory_format), **options)


def empty_strided(
    size: Shape,
    stride: Shape,
    *,
    dtype: torch.dtype | None = None,
    layout: Any = None,
    device: Any = None,
    pin_memory: bool | None = None,
) -> torch.Tensor:
    if pin_memory:
        raise InvalidArgumentError("Only dense CPU tensors can be pinned")
    place, dtype = place_of(device), dtype or torch.get_default_dtype()
    meta, runtime = _meta(place, dtype, tuple(size), tuple(stride)), get_runtime(place)
    if meta:
        return wrap(Tensor.allocate(meta, runtime))
    return over(runtime.allocate(host.span(size, stride) * dtype.itemsize), dtype, size, stride)


@lru_cache(4096)
def _meta(place: Place, dtype: torch.dtype, shape: Shape, strides: Shape) -> TensorMeta | None:
    check_shape(shape)
    if len(shape) != len(strides) or min(strides, default=0) < 0:
        raise InvalidArgumentError(f"no tensor has sizes {list(shape)} and strides {list(strides)}")
    return TensorMeta(place, DATA_TYPES[dtype], shape, strides) if stores(place, dtype) else None


def _operand(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if _private.is_zero_tensor(value):
        return 0
    if value.is_cpu:
        return host.borrow(value)
    try:
        return unwrap(value)
    except InvalidArgumentError:
        if value.device.type == TYPE:
            raise
    raise NoKernelError(f"copy between {value.device} and a {TYPE} device by way of the CPU")


def copy_(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    """Has read or written host memory by the time that it returns, so blocking or not is safe."""
    try:
        written, read = _operand(target), _operand(source)
    except OpaqueTensorError as error:
        reason = str(error)
    else:
        if not (
            isinstance(read, Tensor) and read.dtype.is_complex and not written.dtype.is_complex
        ):
            creation.copy_(written, read)
            return target
        reason = "it discards imaginary parts"
    if isinstance(source, torch.Tensor) and not (source.is_cpu or target.is_cpu):
        return fall_back("aten.copy_", place_of(target.device), reason, _staged, target, source)
    return _staged(target, source)


def _staged(target: torch.Tensor, source: Any) -> torch.Tensor:
    if not isinstance(source, torch.Tensor) or _private.is_zero_tensor(source):
        source = torch.tensor(_operand(source), device="cpu")
    mirror = Mirror([source], [target])
    mirror.on_cpu(target).copy_(mirror.on_cpu(source))
    mirror.write_back()
    return target


def clone(tensor: torch.Tensor, *, memory_format: Any = None) -> torch.Tensor:
    try:
        source = unwrap(tensor)
    except OpaqueTensorError:
        return _composite_clone(tensor, memory_format=memory_format)
    if memory_format in _PRESERVING:
        return wrap(creation.copy(source))
    if memory_format is torch.contiguous_format:
        return wrap(creation.copy(source, None, None, DataLayout.NCHW))
    return _composite_clone(tensor, memory_format=memory_format)


def to_copy(tensor: Any, non_blocking: bool = False, **options: Any) -> torch.Tensor:
    direct = _direct_copy(tensor.dtype, tensor.device, **options)
    if direct and not tensor.is_neg() and isinstance(source := _operand(tensor), Tensor):
        return wrap(creation.copy(source, *direct))
    return _composite_to_copy(tensor, **options)


@lru_cache(4096)
def _direct_copy(
    from_dtype: torch.dtype, from_device: torch.device, **options: Any
) -> tuple[DataType, Place] | None:
    """The dtype and place of a `_to_copy` that is one `copy` to a named device."""
    dtype, device = options.get("dtype") or from_dtype, options.get("device") or from_device
    plain = options.get("layout") in (None, torch.strided) and not options.get("pin_memory")
    named = device.type == TYPE and device.index is not None
    if not (plain and named and options.get("memory_format") in _PRESERVING):
        return None
    place = place_of(device)
    real = all(stores(place, each) and not each.is_complex for each in (dtype, from_dtype))
    return (DATA_TYPES[dtype], place) if real else None


def item(tensor: torch.Tensor) -> Any:
    if not tensor.numel():
        raise InvalidArgumentError("a tensor with no elements cannot be converted to a number")
    try:
        values = unwrap(tensor)
        return (values if values.numel == 1 else values.as_strided((), ())).item()
    except OpaqueTensorError:
        return tensor.cpu().flatten()[0].item()


def shares_tensor_type(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Lets `Module.to` move a parameter in place, which keeps tied weights tied."""
    kinds = ("cpu", "cuda", TYPE)
    return all(_private.is_ordinary(t) and t.device.type in kinds for t in (first, second))


KERNELS = {
    aten.empty.memory_format: empty,
    aten.empty_strided.default: empty_strided,
    aten.copy_.default: copy_,
    aten.clone.default: clone,
    aten._to_copy.default: to_copy,
    aten._local_scalar_dense.default: item,
    aten.resize_.default: storages.resize_,
    aten.set_.default: storages.set_empty,
    aten.set_.source_Storage: storages.set_storage,
    aten.set_.source_Storage_storage_offset: storages.set_view,
    aten.set_.source_Tensor: storages.set_tensor,
    aten.record_stream.default: lambda tensor, stream: None,
}
WITHOUT_AUTOGRAD = {
    aten._has_compatible_shallow_copy_type.default: shares_tensor_type,
    aten._reshape_from_tensor.default: lambda tensor, shape: tensor.reshape(shape.tolist()),
}
