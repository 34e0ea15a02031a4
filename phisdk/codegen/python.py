"""Straight-line Python for warm paths, where a loop would cost as much as the launch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any


@lru_cache(maxsize=2048)
def _code(source: str) -> CodeType:
    return compile(source, "<phisdk generated launch>", "exec")


def make_function(
    parameters: Sequence[str], body: Sequence[str], scope: Mapping[str, Any]
) -> Callable[..., Any]:
    """Values belong in `scope` and not in the text, so that like functions share their code."""
    lines = [f"def launch({', '.join(parameters)}):", *(f"    {line}" for line in body or ["pass"])]
    namespace = dict(scope)
    exec(_code("\n".join(lines)), namespace)
    return namespace.pop("launch")
