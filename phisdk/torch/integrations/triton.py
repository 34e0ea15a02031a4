"""Lets `@triton.jit` kernels run on phi tensors, eagerly and inside `torch.compile`."""

from __future__ import annotations

import sys
from types import FunctionType
from typing import Any
from unittest import mock

import torch

import phisdk.triton
from phisdk.core.storage import Storage
from phisdk.torch.devices import TYPE, index_of
from phisdk.torch.tensors import memory_of


def _memory_of(tensor: torch.Tensor) -> Storage | None:
    return memory_of(tensor.untyped_storage()) if tensor.device.type == TYPE else None


def adapt_package(_: Any) -> None:
    from phisdk.triton.activation import DRIVER

    DRIVER.tensors.memory_of = _memory_of
    DRIVER.tensors.current_device = lambda: torch.device(TYPE, index_of())
    phisdk.triton.activate()


def adapt_dynamo(builder: Any) -> None:
    """Dynamo recognises Triton's objects only where one of its own devices has Triton."""
    wrap = builder.VariableBuilder._wrap

    def wrap_triton_too(self: Any, value: Any) -> Any:
        defined = value if type(value) is FunctionType else type(value)
        if not str(defined.__module__).startswith("triton."):
            return wrap(self, value)
        with mock.patch.object(sys.modules["torch.utils._triton"], "has_triton", lambda: True):
            return wrap(self, value)

    builder.VariableBuilder._wrap = wrap_triton_too
