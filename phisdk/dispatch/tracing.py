"""Running ops on metadata alone, to see what they would do."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from phisdk.core.meta import NUMBERS, TensorMeta
from phisdk.core.tensor import Tensor
from phisdk.dispatch.config import MODE, Mode, using
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.discovery import get_runtime

Tracer = Callable[[KernelContext, Sequence[Any], Sequence[Tensor]], None]
"""Gets each call's context, flat inputs and outputs. Fresh outputs are placeholders."""

TRACING = Mode().changed(tracing=True)
TRACER: ContextVar[Tracer] = ContextVar("phisdk.tracer")
_SOME_NUMBER = {meta: kind(1) for kind, meta in NUMBERS.items()}


@contextmanager
def tracing(tracer: Tracer) -> Iterator[None]:
    """Inside the block, ops are validated and shown to `tracer`, and nothing runs."""
    with using(TRACER, tracer), using(MODE, TRACING):
        yield


def placeholder(meta: TensorMeta | None) -> Any:
    """A value that has `meta` and no data."""
    if meta is None or meta.is_number:
        return meta and _SOME_NUMBER[meta]
    return Tensor.placeholder(meta, get_runtime(meta.place))
