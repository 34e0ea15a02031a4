"""The device of a call, and its arguments as a lowering takes them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from phisdk.core.place import Place
from phisdk.core.tensor import Tensor
from phisdk.dispatch.tracing import placeholder
from phisdk.ops.creation import copy
from phisdk.torch import _private, generators, host
from phisdk.torch.aten import Decline
from phisdk.torch.devices import TYPE, place_of
from phisdk.torch.errors import mixed_devices
from phisdk.torch.schemas import Argument, Signature
from phisdk.torch.tensors import meta_for, unwrap, wrap

_LENGTHS = ("input_lengths", "target_lengths", "lengths", "batch_sizes")


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)


def map_tensors(function: Callable[[Any], Any], value: Any, kind: type = torch.Tensor) -> Any:
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, (list, tuple)):
        items = [map_tensors(function, item, kind) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def wrap_all(result: Any) -> Any:
    return map_tensors(wrap, result, Tensor)


def call_place(form: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Place:
    """Where a call runs. As on any device, only CPU scalars and indices may join in."""
    found: torch.device | None = None
    for argument, value in form.pairs(args, kwargs):
        if "Tensor" in argument.type:
            for tensor in tensors_in(value):
                if not (tensor.is_cpu and _may_stay_on_cpu(argument, tensor)):
                    device = tensor.device
                    if found is not None and device != found:
                        raise mixed_devices(form.name, found, device)
                    found = device
    target = kwargs.get("device")
    if target is not None and target.type == TYPE:
        return place_of(target)
    if found is not None and found.type != TYPE:
        raise mixed_devices(form.name, found, torch.device(TYPE))
    return place_of(found)


def _may_stay_on_cpu(argument: Argument, tensor: torch.Tensor) -> bool:
    indexes = argument.type == "List[Optional[Tensor]]" or argument.name in _LENGTHS
    return not argument.written and (indexes or not tensor.dim())


def lower_arguments(
    form: Signature, draws: bool, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    place = call_place(form, args, kwargs)

    def operand(tensor: torch.Tensor) -> Tensor:
        # To trace an op that has no meta kernel, PyTorch runs it on zeros like its fake inputs.
        if form.base_name == "zeros_like" and _private.is_fake(tensor):
            return placeholder(meta_for(place, tensor.dtype, tensor.shape, tensor.stride()))
        return copy(host.borrow(tensor), None, place) if tensor.is_cpu else unwrap(tensor)

    def lower(argument: Argument, value: Any) -> Any:
        if "Tensor" in argument.type:
            return map_tensors(operand, value)
        if "Generator" in argument.type:
            return generators.stream(value, place)
        if isinstance(value, torch.device):
            if value.type != TYPE:
                raise Decline(f"its result belongs on {value}")
            return place_of(value)
        return value

    values = [lower(*pair) for pair in zip(form.arguments, args, strict=False)]
    options = {name: lower(form.by_name[name], value) for name, value in kwargs.items()}
    if options.get("layout") not in (None, torch.strided):
        raise Decline("its result is sparse")
    if draws and "generator" not in form.bind(args, kwargs):
        options["generator"] = generators.stream(None, place)
    return values, options
