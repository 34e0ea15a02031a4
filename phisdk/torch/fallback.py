"""Any op, on PyTorch's CPU kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from phisdk.core.errors import NoKernelError
from phisdk.core.place import Place
from phisdk.dispatch.fallback import fall_back
from phisdk.torch import _private, generators
from phisdk.torch._private import Overload
from phisdk.torch.arguments import call_place, map_tensors, tensors_in
from phisdk.torch.devices import TYPE
from phisdk.torch.mirror import Mirror, upload
from phisdk.torch.schemas import Argument, Signature, signature

NO_LOWERING = "phisdk has no lowering for it"
READ_HOST_MEMORY = """
    _grid_sampler_2d_cpu_fallback _grid_sampler_2d_cpu_fallback_backward
    _saturate_weight_to_fp16 _sobol_engine_draw _sobol_engine_ff_ _sobol_engine_scramble_
    _sobol_engine_initialize_state_ choose_qparams_optimized fbgemm_linear_quantize_weight
    fbgemm_pack_gemm_matrix_fp16 fbgemm_pack_quantized_matrix fbgemm_linear_fp16_weight
    fbgemm_linear_fp16_weight_fp32_activation fbgemm_linear_int8_weight
    fbgemm_linear_int8_weight_fp32_activation
"""
_CPU = torch.device("cpu")


def run_fallback(op: Overload, reason: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run a call on the CPU, counted, and leave every result and write on the device."""
    form = signature(op)
    if form.is_view:
        raise NoKernelError(f"{op} makes a view that a {TYPE} device cannot represent")
    if not _private.runs_on_cpu(op):
        raise NoKernelError(f"{op} has a kernel neither for a {TYPE} device nor for the CPU")
    place = call_place(form, args, kwargs)
    return fall_back(form.name, place, reason, _run, op, place, args, kwargs)


def _run(op: Overload, place: Place, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    form = signature(op)
    made, mirror = compute_on_cpu(op, place, args, kwargs)
    if kwargs.get("device") != _CPU:
        if len(form.returned) == 1:
            made = _uploaded(made, place, form.returned[0])
        elif form.returned:
            pairs = zip(made, form.returned, strict=True)
            made = tuple(_uploaded(item, place, alias) for item, alias in pairs)
    mirror.write_back()
    return form.results(made, args, kwargs)


def _uploaded(made: Any, place: Place, alias: str | None) -> Any:
    return None if alias else map_tensors(lambda tensor: upload(tensor, place), made)


def compute_on_cpu(
    op: Overload, place: Place, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, Mirror]:
    """The results on the CPU. Nothing on the device has changed yet."""
    form = signature(op)
    pairs = list(form.pairs(args, kwargs))
    tensors = [tensor for _, value in pairs for tensor in tensors_in(value)]
    written = [t for argument, value in pairs if argument.written for t in tensors_in(value)]
    mirror = Mirror(tensors, written, whole="storage_offset" in form.by_name)

    def convert(argument: Argument, value: Any) -> Any:
        if "Generator" in argument.type:
            return generators.for_cpu_kernel(value, place)
        if isinstance(value, torch.device):
            return _CPU
        return map_tensors(mirror.on_cpu, as_operand(form, argument, value, tensors))

    values = [convert(*pair) for pair in pairs]
    options = dict(zip(kwargs, values[len(args) :], strict=True))
    drawing: AbstractContextManager[Any] = nullcontext()
    if "generator" in form.by_name and "generator" not in form.bind(args, kwargs):
        options["generator"] = generators.for_cpu_kernel(None, place)
    elif "generator" not in form.by_name and torch.Tag.nondeterministic_seeded in op.tags:
        drawing = generators.lending_to_cpu(place)
    with drawing, torch.autocast("cpu", enabled=False):
        return op(*values[: len(args)], **options), mirror


def as_operand(
    form: Signature, argument: Argument, value: Any, tensors: Sequence[torch.Tensor]
) -> Any:
    """PyTorch hands us a wrapped number as a number, but few of its ops take one back."""
    is_tensor = argument.type in ("Tensor", "Optional[Tensor]")
    if not is_tensor or not isinstance(value, (int, float, complex)):
        return value
    if _private.takes_numbers(form.base_name):
        return value
    exact = torch.from_numpy(np.array(value))
    return exact.to(torch.result_type(tensors[0], value))
