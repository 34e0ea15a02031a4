"""A kernel that a backend lacks: what it costs, and the ways to supply it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from phisdk.core.errors import DTypeError
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.kernel import kernel_parameters
from phisdk.dispatch.op import Op
from phisdk.dispatch.selection import select, trace_function
from phisdk.dispatch.tracing import tracing


@dataclass
class MissingKernel:
    op: str
    dtype: str
    """Empty for a PyTorch operator that has no phisdk op."""
    place: str
    route: str
    """How it ran instead: "fallback" or "decomposed"."""
    reason: str = ""
    signature: str = ""
    primitives: list[str] = field(default_factory=list)
    """Kernels that, between them, would also keep it on the device."""
    calls: int = 0
    seconds: float = 0
    bytes_moved: int = 0
    launches: int = 0


def signature(op: Op) -> str:
    """The first line of a dense kernel for `op`."""
    return f"def {op}({kernel_parameters(op)}):"


def leaves(ctx: KernelContext) -> list[KernelContext] | None:
    """The calls that this one decomposes into; None if it does not."""
    op = ctx.op
    if op.decomposition is None or (op.primitive and all(map(ctx.is_default, op.extras))):
        return None
    try:
        return calls_of(ctx, op.decomposition)
    except DTypeError:
        return None


def calls_of(ctx: KernelContext, function: Callable[..., Any]) -> list[KernelContext]:
    found: list[KernelContext] = []
    with tracing(lambda leaf, *_: found.append(leaf)):
        trace_function(ctx, function)
    return found


def missing_primitives(ctx: KernelContext) -> set[str]:
    """The ops that decompose no further and keep this call off its device."""
    choice = select(ctx)
    if choice.route == "rewrite" and choice.function:
        parts: list[KernelContext] | None = calls_of(ctx, choice.function)
    else:
        parts = leaves(ctx) if choice.route == "fallback" else []
    return {ctx.op.name} if parts is None else set().union(*map(missing_primitives, parts))
