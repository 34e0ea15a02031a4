"""Finding the first op whose result differs from the reference's, given the same inputs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from phisdk.core.errors import DivisionByZeroError, InvalidArgumentError, OutOfRangeError
from phisdk.core.locks import fork_safe_lock
from phisdk.core.observers import Event, Observer
from phisdk.core.place import CPU
from phisdk.core.runtime import HOST
from phisdk.core.tensor import Tensor
from phisdk.core.transfer import move
from phisdk.dispatch.config import observe, unobserved
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.discovery import get_backend
from phisdk.dispatch.selection import select
from phisdk.tools.closeness import Tolerance, difference, scale_of, tolerance_for
from phisdk.tools.origin import current_origin
from phisdk.tools.reproducer import save_reproducer


@dataclass
class Divergence:
    op: str
    kernel: str
    call: str
    """The op with the dtypes, shapes and strides of its arguments."""
    difference: str
    module: str
    source: str
    code: str
    reproducer: str = ""

    def __str__(self) -> str:
        details = {name: text for name, text in asdict(self).items() if text and name != "op"}
        lines = [f"  {name + ':':<12}{text}" for name, text in details.items()]
        return "\n".join([f"{self.op} is the first op that differs from the reference", *lines])


class Numerics(Observer):
    """What `check_numerics` finds. It stops checking after the first difference."""

    def __init__(self, reproducer: Path | None = None, tolerance: Tolerance | None = None) -> None:
        self.first: Divergence | None = None
        self.checked = 0
        self._reproducer, self._tolerance = reproducer, tolerance
        self._before: dict[int, tuple[list[Any], list[Any]]] = {}
        self._lock = fork_safe_lock()

    @property
    def ok(self) -> bool:
        return self.first is None

    def enter(self, event: Event) -> None:
        if self.first or event.kind != "op" or event.place is CPU:
            return
        ctx: KernelContext = event.context
        # Ops that only call other ops are checked through those.
        if select(ctx).route in ("kernel", "move", "fallback"):
            with unobserved():
                copies = [
                    move(x, HOST) if i in ctx.tensors else x for i, x in enumerate(event.inputs)
                ]
            self._before[id(event)] = [*event.inputs, *event.outputs], copies

    def exit(self, event: Event) -> None:
        values, copies = self._before.pop(id(event), (None, []))
        if values is None or event.failed or self.first:
            return
        with unobserved():
            found = next(self._differences(event, copies), "")
        with self._lock:
            self.checked += 1
            if found and not self.first:
                self.first = self._describe(event.context, found, values, copies)

    def _differences(self, event: Event, copies: list[Any]) -> Iterator[str]:
        ctx: KernelContext = event.context
        results = [*event.outputs, *(event.inputs[slot] for slot in ctx.mutated)]
        actual = [move(result, HOST).array for result in results]
        try:
            expected = _reference(ctx, copies)
        except (OutOfRangeError, DivisionByZeroError) as refusal:
            yield f"it raised nothing, but the reference refuses the call: {refusal}"
            return
        inputs, table = [copies[i].array for i in ctx.tensors], get_backend(ctx.place).tolerances
        for result, got, reference in zip(results, actual, expected, strict=True):
            with np.errstate(all="ignore"):
                want = reference.array.astype(got.dtype, copy=False)
            if got.tobytes() != want.tobytes():
                # A narrow result may be written into a wider `out`.
                dtype = min(result.dtype, reference.dtype, key=lambda dtype: dtype.itemsize)
                tolerance = self._tolerance or tolerance_for(table, [ctx.op.name], dtype)
                if found := difference(got, want, tolerance, scale_of(ctx.op, inputs, want)):
                    yield found
        if ctx.has_out or ctx.mutated:
            return  # An input may share the memory that was written.
        for slot, name in ((i, param.name) for i, param, _ in ctx.slots() if i in ctx.tensors):
            if move(event.inputs[slot], HOST).array.tobytes() != copies[slot].array.tobytes():
                yield f"it changed {name}, which it should only read"

    def _describe(
        self, ctx: KernelContext, found: str, values: list[Any], copies: list[Any]
    ) -> Divergence:
        kernel = select(ctx).kernel
        name = kernel.name if kernel else ""
        first = Divergence(ctx.op.name, name, repr(ctx), found, *current_origin())
        if self._reproducer:
            options = f"tolerance={tuple(self._tolerance)}" if self._tolerance else ""
            save_reproducer(self._reproducer, ctx, values, copies, options)
            first.reproducer = str(self._reproducer)
        return first

    def as_json(self) -> dict[str, Any]:
        return {"ok": self.ok, "checked": self.checked, "first": self.first and asdict(self.first)}

    def __str__(self) -> str:
        return str(self.first or f"{self.checked:,} ops on devices agree with the reference")


def _reference(ctx: KernelContext, copies: Sequence[Any]) -> list[Tensor]:
    """The outputs, then the mutated inputs, as the CPU computes them."""
    flat = [move(x, HOST) if slot in ctx.mutated else x for slot, x in enumerate(copies)]
    arguments = ctx.arguments(flat) | ({"place": CPU} if "place" in ctx.attrs else {})
    returned = ctx.op.function(**arguments)
    outputs = (returned if type(returned) is tuple else (returned,))[: len(ctx.outputs)]
    return [*outputs, *(flat[slot] for slot in ctx.mutated)]


@contextmanager
def check_numerics(
    reproducer: str | os.PathLike[str] | None = None,
    *,
    tolerance: tuple[float, float] | None = None,
) -> Iterator[Numerics]:
    """Run each op inside a `with` block again on the CPU, with the same inputs, and compare.

    The first that differs is saved as the script `reproducer`, with its inputs in a `.npz` file
    beside it. `tolerance`, as (rtol, atol), replaces the backend's for every float op.
    """
    path = None if reproducer is None else Path(reproducer)
    if path and (path.suffix.lower() != ".py" or not path.parent.is_dir() or path.is_dir()):
        raise InvalidArgumentError(
            f"the reproducer must be a .py file in an existing folder: {path}"
        )
    with observe(
        Numerics(path, None if tolerance is None else Tolerance.of(tolerance))
    ) as numerics:
        yield numerics
