"""Random ops that activation checkpointing runs again in the backward pass, on the same numbers.

PyTorch's own wrappers know the random state of its built-in devices only.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from phisdk.torch import generators
from phisdk.torch.arguments import tensors_in
from phisdk.torch.compile import _private
from phisdk.torch.devices import TYPE, place_of


def _generator(args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Generator | None:
    """The default generator of the phi device that a call draws on, if it draws on one."""
    devices = [kwargs.get("device"), *(x.device for x in tensors_in(args))]
    device = next((x for x in devices if x is not None), None)
    if device is None or device.type != TYPE:
        return None
    return generators.DEFAULTS[place_of(device)]


def _run_and_save_state(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    generator = _generator(args, kwargs)
    if generator is None:
        return _private.RUN_AND_SAVE_RNG_STATE(op, *args, **kwargs)
    return generator.get_state(), op(*args, **kwargs)


def _run_with_state(state: torch.Tensor, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    generator = _generator(args, kwargs)
    if generator is None:
        return _private.RUN_WITH_RNG_STATE(state, op, *args, **kwargs)
    current = generator.get_state()
    generator.set_state(state)
    try:
        return op(*args, **kwargs)
    finally:
        generator.set_state(current)


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    _private.RUN_AND_SAVE_RNG_STATE: _run_and_save_state,
    _private.RUN_WITH_RNG_STATE: _run_with_state,
}
