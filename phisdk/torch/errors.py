"""Errors of the types that PyTorch programs catch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from phisdk.core import errors
from phisdk.torch import _private


class OutOfMemoryError(errors.OutOfMemoryError, torch.OutOfMemoryError):
    """Caught as the SDK's error or as PyTorch's."""


def mixed_devices(name: str, first: torch.device, second: torch.device) -> Exception:
    return errors.InvalidArgumentError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{first} and {second}, in {name}"
    )


def entry_point(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, as PyTorch should call it."""

    @_private.hidden_from_dynamo
    def enter(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except errors.OutOfMemoryError as error:
            raise OutOfMemoryError(*error.args) from error.__cause__

    return enter
