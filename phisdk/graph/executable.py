"""A program after its passes, ready to run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from phisdk.core.tensor import Tensor
from phisdk.dispatch.config import MODE
from phisdk.graph.inlining import inline
from phisdk.graph.program import Program
from phisdk.graph.replay import Replay


class Executable:
    def __init__(self, program: Program) -> None:
        self.program = inline(program, MODE.get())
        self._replays: dict[Any, Replay] = {}

    def run(self, given: list[Any]) -> Sequence[Tensor]:
        mode, program = MODE.get(), self.program
        if mode not in self._replays:
            self._replays[mode] = Replay(program, mode)
        given += [program.scope[name] for name in list(program.inputs)[len(given) :]]
        for generator, count in program.draws:
            given += generator.take(count)
        return self._replays[mode](given)
