"""A program that can be run: its passes for each set of settings, and its bound launches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import pairwise
from types import NoneType
from typing import Any

from phisdk.core.dtype import DataType
from phisdk.core.errors import InvalidArgumentError, PreconditionError
from phisdk.core.meta import TensorMeta
from phisdk.core.runtime import HOST
from phisdk.core.tensor import Tensor
from phisdk.dispatch.config import MODE, Mode
from phisdk.dispatch.fallback import fall_back
from phisdk.graph.folding import ANCHOR
from phisdk.graph.passes import Optimized, optimize
from phisdk.graph.program import Program
from phisdk.graph.recording import CAPTURED
from phisdk.graph.regions import claim_launches
from phisdk.graph.replay import Replay
from phisdk.graph.scope import TransferScope

WATCHERS: ContextVar[tuple[Callable[[Optimized], None], ...]] = ContextVar(
    "phisdk.program_watchers", default=()
)
"""Each is shown every program that runs."""


class Executable:
    """Call it with the program's leading inputs. The others come from the program's scope."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._names = list(program.inputs)
        updated = program.updated()
        self._written = [at for at, x in enumerate(program.inputs.values()) if x.buffer in updated]
        anchor = Tensor.placeholder(TensorMeta(HOST.place, DataType.uint8, (0,)), HOST)
        self._scope = program.scope.child({ANCHOR: anchor})
        self._captured = {
            name: self._check(name, program.scope[name])
            for name in self._names
            if name.startswith(CAPTURED)
        }
        self._optimized: dict[Mode, Optimized] = {}
        self._bound: dict[Mode, tuple[Optimized, Replay]] = {}

    def optimized(self) -> Optimized:
        """The result of the passes under the current settings."""
        mode = MODE.get().changed(observed=False)
        if mode not in self._optimized:
            self._optimized[mode] = optimize(self.program, mode)
        return self._optimized[mode]

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if len(inputs) > len(self._names):
            raise InvalidArgumentError(
                f"the program takes {len(self._names)} inputs, not {len(inputs)}"
            )
        for name, tensor in zip(self._names, inputs, strict=False):
            self._check(name, tensor)
        return self.run(list(inputs))

    def _check(self, name: str, tensor: Any) -> Tensor:
        meta = self.program.inputs[name].meta
        if not isinstance(tensor, Tensor) or tensor.meta is not meta:
            found = getattr(tensor, "meta", type(tensor).__name__)
            raise InvalidArgumentError(
                f"the program was recorded for {name} as {meta}, not {found}"
            )
        if not tensor.is_initialized:
            raise PreconditionError(f"{name} is uninitialised")
        return tensor

    def run(self, given: list[Any]) -> Sequence[Tensor]:
        """A call whose inputs are known to fit. It empties `given`, to free them early."""
        mode = MODE.get()
        optimized, replay = self._bound.get(mode) or self._bind(mode)
        for watch in WATCHERS.get():
            watch(optimized)
        given += [
            self._captured[name] if name in self._captured else self._check(name, self._scope[name])
            for name in self._names[len(given) :]
        ]
        if self._written and _overlap(given, self._written):
            # The passes took the inputs to be apart.
            replay = Replay(self.program, mode, eagerly=True)
        else:
            for name, place, reason in optimized.fallbacks:
                fall_back(name, place, reason, NoneType)
            if optimized.recipes:
                given += self._transformed(optimized, given)
        for generator, count in self.program.draws:
            given += generator.take(count)
        return replay(given)

    def _transformed(self, optimized: Optimized, given: list[Tensor]) -> list[Tensor]:
        variables = self._scope.child(zip(self._names, given, strict=True))
        return list(map(TransferScope(variables, optimized.recipes).__getitem__, optimized.recipes))

    def _bind(self, mode: Mode) -> tuple[Optimized, Replay]:
        optimized = self.optimized()
        self._bound[mode] = optimized, Replay(claim_launches(optimized.program, mode), mode)
        return self._bound[mode]


def _overlap(tensors: list[Tensor], written: list[int]) -> bool:
    """Whether tensors in a storage that is written to share any bytes."""
    spans: dict[int, list[tuple[int, int]]] = {id(tensors[at].storage): [] for at in written}
    for x in tensors:
        if (known := spans.get(id(x._storage))) is not None:
            known.append((x.byte_offset, x.byte_offset + x.meta.span * x.meta.dtype.itemsize))
    return any(a[1] > b[0] for known in spans.values() for a, b in pairwise(sorted(known)))
