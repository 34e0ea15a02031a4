"""One entry of PyTorch's module database on a device, against the same module on the CPU."""

from __future__ import annotations

import copy
import warnings
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.testing._internal.common_modules import ModuleErrorEnum, module_db
from torch.utils._pytree import tree_map

from phisdk.testing.torch_db import operators


class Entry(NamedTuple):
    full_name: str
    info: Any


class Sample(NamedTuple):
    case: Any
    dtype: torch.dtype

    def summary(self) -> str:
        made = self.case.constructor_input
        return f"{self.case.desc!r}, made with {made.args} and {made.kwargs}"


ENTRIES = [Entry(info.name, info) for info in module_db]


def samples_of(entry: Entry, dtype: torch.dtype, mode: str, limit: int) -> list[Any]:
    info = entry.info
    torch.manual_seed(0)
    options = {"requires_grad": mode != "inference", "training": mode.endswith("training")}
    if mode == "errors":
        make: Any = info.module_error_inputs_func or (lambda *args, **options: [])
        failing = make(info, "cpu", dtype, **options)
        in_forward = [x for x in failing if x.error_on is ModuleErrorEnum.FORWARD_ERROR]
        cases = [x.module_error_input for x in in_forward]
    else:
        cases = info.module_inputs_func(info, "cpu", dtype, **options)
    return [Sample(case, dtype) for case in cases if case.forward_input][: limit or None]


def moved(value: Any, device: torch.device, dtype: torch.dtype, mode: str) -> Any:
    if isinstance(value, torch.nn.utils.rnn.PackedSequence):
        return value._replace(data=moved(value.data, device, dtype, mode))
    if not isinstance(value, torch.Tensor):
        return value
    x = value.detach().to(dtype) if value.is_floating_point() and mode != "errors" else value
    x = operators.channels_last(x) if mode == "permuted-training" else x
    return operators.replica(x.detach().requires_grad_(value.requires_grad), device)


def run(
    module: Any, given: Any, mode: str, device: torch.device, dtype: torch.dtype
) -> list[torch.Tensor]:
    """The results, the gradients and then the module's state."""
    module = copy.deepcopy(module).to(device, dtype).train(mode.endswith("training"))
    args, kwargs = tree_map(
        lambda x: moved(x, device, dtype, mode),
        (given.args, given.kwargs),
        is_leaf=lambda x: isinstance(x, torch.nn.utils.rnn.PackedSequence),
    )
    with torch.set_grad_enabled(mode != "inference"):
        results = operators.tensors(module(*args, **kwargs))
    leaves = [*operators.tensors((args, kwargs)), *module.parameters()]
    if any(x.requires_grad for x in results):
        results += operators.gradients_of(results, leaves)
    return [x.detach().cpu() for x in (*results, *module.state_dict().values())]


def built(entry: Entry, sample: Sample) -> torch.nn.Module:
    made, given = sample.case.constructor_input, sample.case.forward_input
    module = entry.info.module_cls(*made.args, **made.kwargs).to(sample.dtype)
    if entry.info.is_lazy:
        with torch.no_grad():
            module(*given.args, **given.kwargs)
    return module


def check(entry: Entry, sample: Sample, mode: str, device: torch.device) -> None:
    """Raises `Mismatch`, `Incomparable` or the device's own error unless the sample is right."""
    warnings.simplefilter("ignore")
    module, cpu = built(entry, sample), torch.device("cpu")

    def on(device: torch.device, dtype: torch.dtype = sample.dtype) -> list[torch.Tensor]:
        return run(module, sample.case.forward_input, mode, device, dtype)

    try:
        expected = on(cpu)
    except Exception as refusal:
        if mode != "errors":
            raise operators.Incomparable(f"the CPU raises {refusal}") from None
        try:
            on(device)
        except type(refusal):
            return
        raise operators.Mismatch(f"no error, where the CPU raises {refusal!r}") from None
    actual, exact = on(device), cache(lambda: on(cpu, torch.float64))
    described = [[(x.dtype, x.shape) for x in side] for side in (actual, expected)]
    if described[0] != described[1]:
        raise operators.Mismatch("{}, not {}".format(*described))
    # A module that draws random numbers disagrees with itself.
    for i, (got, want, again) in enumerate(zip(actual, expected, on(cpu), strict=True)):
        if torch.allclose(want, again, 0, 0, equal_nan=True):
            operators.compare_values(got, want, lambda i=i: exact()[i])
