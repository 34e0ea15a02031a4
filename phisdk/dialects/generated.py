"""Registering the generated kernels, whichever language they are written in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from phisdk.codegen.lowering import LOWERED_OPS
from phisdk.core.dtype import REALS
from phisdk.core.layout import DataLayout
from phisdk.dispatch.backend import Backend
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.kernel import Builder


def register_generated(
    backend: Backend,
    name: str,
    build: Builder,
    supports: Callable[[KernelContext], bool],
    **by_op: dict[str, Any],
) -> None:
    """`by_op` gives some ops more options of `Backend.kernel`."""
    options: dict[str, Any] = {"name": name, "dtypes": REALS, "supports": supports}
    backend.formulas(**options)(build)
    for op in LOWERED_OPS:
        backend.kernel(op, layout=DataLayout.ANY, builds=True, **options | by_op.get(op, {}))(build)
    backend.kernel("argsort", name=name, dtypes=REALS, builds=True)(build)
