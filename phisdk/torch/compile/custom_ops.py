"""A plugin's fused ops as PyTorch operators, eager and compiled."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from phisdk.core.errors import InvalidArgumentError
from phisdk.core.meta import TensorMeta
from phisdk.core.place import CPU
from phisdk.dispatch.discovery import backends
from phisdk.dispatch.infer import infer
from phisdk.dispatch.op import Op, find_op
from phisdk.dispatch.params import REQUIRED, Param
from phisdk.graph.patterns import PLUGIN_PATTERNS
from phisdk.torch.compile.memory import Memory
from phisdk.torch.tensors import DATA_TYPES, TORCH_DTYPES

LOWERINGS: dict[Any, Callable[..., Any]] = {}


def torch_op(op: Any) -> Callable[..., torch.Tensor]:
    """The operator `torch.ops.phisdk.NAME` for a `fused_op` or its name. It has no gradient.

    It runs the kernel of its tensors' device, or else the plain form.
    """
    backends()  # Loading the plugins declares their ops.
    declared = find_op(op)
    if not any(pattern.op is declared for pattern in PLUGIN_PATTERNS):
        raise InvalidArgumentError(f"{declared} was not declared with fused_op")
    return _registered(declared)


@cache
def _registered(op: Op) -> Any:
    schema = f"({', '.join(map(_in_schema, op.params))}) -> Tensor"
    run = partial(_run, op, Memory(CPU))
    operator = torch.library.custom_op(f"phisdk::{op.name}", run, mutates_args=(), schema=schema)
    operator.register_fake(partial(_fake, op))
    overload = getattr(torch.ops.phisdk, op.name).default
    LOWERINGS[overload] = op.function
    return overload


def _in_schema(param: Param) -> str:
    text = f"{param.type}{'?' * param.optional} {param.name}"
    return text if param.default is REQUIRED else f"{text}={param.default!r}"


def _device(op: Op, arguments: tuple[Any, ...]) -> torch.device:
    devices = {x.device for x in arguments if isinstance(x, torch.Tensor)}
    if len(devices) != 1:
        names = ", ".join(sorted(map(str, devices)))
        raise RuntimeError(f"{op}: expected all tensors to be on the same device, not {names}")
    return devices.pop()


def _run(op: Op, memory: Memory, *arguments: Any) -> torch.Tensor:
    device = _device(op, arguments)
    detached = [x.detach() if isinstance(x, torch.Tensor) else x for x in arguments]
    return memory.hand_over(op.function(*map(memory.borrow_any, detached)).contiguous(), device)


def _fake(op: Op, *arguments: Any) -> torch.Tensor:
    def described(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        return TensorMeta(CPU, DATA_TYPES[x.dtype], tuple(map(int, x.shape)))

    given = [*map(described, arguments), *(p.default for p in op.params[len(arguments) :])]
    (meta,) = infer(op, {p.name: x for p, x in zip(op.params, given, strict=True)}).outputs
    return torch.empty(meta.shape, dtype=TORCH_DTYPES[meta.dtype], device=_device(op, arguments))
