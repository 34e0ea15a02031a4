"""One entry of PyTorch's optimizer database on a device, against the same steps on the CPU."""

from __future__ import annotations

import copy
import warnings
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.testing._internal.common_optimizers import optim_db

from phisdk.testing.torch_db import operators

STEPS = 7
"""RAdam changes its rule after five."""


class Entry(NamedTuple):
    full_name: str
    info: Any


class Sample(NamedTuple):
    options: dict[str, Any]
    dtype: torch.dtype

    def summary(self) -> str:
        return str(self.options)


ENTRIES = [Entry(info.name, info) for info in optim_db]


def samples_of(entry: Entry, dtype: torch.dtype, mode: str, limit: int) -> list[Any]:
    info = entry.info
    forms: list[dict[str, bool]] = [{}]
    forms += [{form: True} for form in info.supported_impls if form != "differentiable"]
    cases = info.optim_inputs_func("cpu")[: limit or None]
    return [Sample(case.kwargs | form, dtype) for case in cases for form in forms]


def trained(
    entry: Entry, options: Any, device: torch.device, dtype: torch.dtype, narrow: torch.dtype
) -> list[torch.Tensor]:
    """The parameters and the optimizer's state after some steps on a quadratic loss."""
    seeded = torch.Generator().manual_seed(0)

    def drawn(shape: tuple[int, ...]) -> torch.Tensor:
        return torch.randn(shape, generator=seeded).to(narrow).to(device, dtype)

    shapes = [(3, 5), (4, 2)] + [(6,), (), (2, 3, 2)] * (entry.full_name != "Muon")
    parameters = [drawn(shape).requires_grad_() for shape in shapes]
    targets = [drawn(shape) for shape in shapes]
    optimizer = entry.info.optim_cls(parameters, **copy.deepcopy(options))

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        loss: Any = sum(((x - y) ** 2).sum() for x, y in zip(parameters, targets, strict=True))
        loss.backward()
        if entry.info.only_supports_sparse_grads:
            for x in parameters:
                x.grad = x.grad.to_sparse()
        return loss

    for step in range(STEPS):
        optimizer.step(closure)
        if step == STEPS // 2:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    state = [sorted(optimizer.state[x].items()) for x in parameters]
    return [x.detach().cpu() for x in operators.tensors((parameters, state))]


def check(entry: Entry, sample: Sample, mode: str, device: torch.device) -> None:
    """Raises `Mismatch`, `Incomparable` or the device's own error unless the sample is right."""
    warnings.simplefilter("ignore")

    def on(device: torch.device, dtype: torch.dtype = sample.dtype) -> list[torch.Tensor]:
        return trained(entry, sample.options, device, dtype, sample.dtype)

    try:
        expected = on(torch.device("cpu"))
    except Exception as error:
        raise operators.Incomparable(f"the CPU raises {error}") from None
    actual, exact = on(device), cache(lambda: on(torch.device("cpu"), torch.float64))
    if len(actual) != len(expected):
        raise operators.Mismatch(f"{len(actual)} tensors, not {len(expected)}")
    for i, (got, want) in enumerate(zip(actual, expected, strict=True)):
        operators.compare_values(got, want, lambda i=i: exact()[i])
