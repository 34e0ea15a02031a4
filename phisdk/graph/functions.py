"""Compiling a Python function of ops."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from phisdk.core.errors import DTypeError
from phisdk.core.tensor import Tensor
from phisdk.dispatch.config import MODE
from phisdk.graph.executable import Executable, OutdatedProgramError
from phisdk.graph.recent import Recent
from phisdk.graph.recording import record
from phisdk.graph.scope import Scope


def compile(function: Callable[..., Any], *, scope: Scope | None = None) -> Callable[..., Any]:
    """`function`, recorded once for each set of its tensors' metas and then run as a program.

    It takes tensors by position, and returns one, a tuple of them or None.
    """
    known: Recent[tuple[Executable, type]] = Recent()

    def build(inputs: tuple[Tensor, ...]) -> tuple[Executable, type]:
        kinds = []

        @functools.wraps(function)
        def noted(*placeholders: Tensor) -> Any:
            result = function(*placeholders)
            kinds.append(type(result))
            return result

        return Executable(record(noted, *inputs, scope=scope)), kinds[0]

    @functools.wraps(function)
    def compiled(*inputs: Tensor) -> Any:
        if MODE.get().tracing:
            return function(*inputs)
        for x in inputs:
            if not isinstance(x, Tensor):
                raise DTypeError(f"a program takes tensors, not {type(x).__name__}")
        signature = tuple([x.meta for x in inputs])
        executable, kind = known.get(signature, build, inputs)
        try:
            results = executable(*inputs)
        except OutdatedProgramError:
            known.forget(signature)
            executable, kind = known.get(signature, build, inputs)
            results = executable(*inputs)
        if kind is Tensor:
            return results[0]
        return None if kind is type(None) else list(results) if kind is list else tuple(results)

    return compiled
