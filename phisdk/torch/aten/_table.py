"""The tables, and the decorators that fill them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Overload = Any
"""One overload of an ATen op, such as `torch.ops.aten.add.Tensor`."""
Lowering = Callable[..., Any]
_F = TypeVar("_F", bound=Lowering)

LOWERINGS: dict[Overload, Lowering] = {}
VIEWS: dict[Overload, Lowering] = {}
DECOMPOSITIONS: dict[Overload, Lowering] = {}
"""Unlike lowerings, these take and give PyTorch's own tensors."""
FUSED: set[Overload] = set()
"""The decompositions that an eager call traces and fuses."""
READS_DATA: set[Overload] = set()


class Decline(Exception):
    """A lowering, before it wrote anything, passes its call on to a decomposition or the CPU."""


class Refusal(Decline):
    """PyTorch most likely refuses the call too, and says why before any fallback is announced."""


def refuse_unless(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


def decline_unless(condition: object, reason: str) -> None:
    if not condition:
        raise Decline(reason)


def overloads(names: str) -> list[Overload]:
    """The overloads that a text such as "add.Tensor relu" names."""
    parts = (name.partition(".") for name in names.split())
    return [getattr(getattr(torch.ops.aten, op), form or "default") for op, _, form in parts]


def lowers(names: str, *, reads_data: bool = False) -> Callable[[_F], _F]:
    READS_DATA.update(overloads(names) if reads_data else ())
    return _filling(LOWERINGS, names)


def _filling(table: dict[Overload, Lowering], names: str) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        table.update(dict.fromkeys(overloads(names), function))
        return function

    return register


def views(names: str) -> Callable[[_F], _F]:
    return _filling(VIEWS, names)


def decomposes(names: str) -> Callable[[_F], _F]:
    return _filling(DECOMPOSITIONS, names)
