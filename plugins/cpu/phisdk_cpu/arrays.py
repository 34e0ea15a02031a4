"""What every kernel needs of NumPy."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from phisdk.plugin import Launch

Array: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]

_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")
quiet_context = _QUIET.copy
"""Overflow and NaN are results, not warnings. Entering a copy is far cheaper than `errstate`."""


def quietly(launch: Callable[..., Any]) -> Launch:
    return lambda *data: quiet_context().run(launch, *data)
