"""What the programs that ran do, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from phisdk.dispatch.config import using
from phisdk.dispatch.explain import explain_context
from phisdk.graph.executable import WATCHERS
from phisdk.graph.page import page
from phisdk.graph.passes import Optimized
from phisdk.graph.program import Names, Node, Program
from phisdk.graph.summary import Launch, Summary, Transfer


class Explanation:
    """`str()` gives the text, `html()` the page, and `programs` the same as data."""

    def __init__(self) -> None:
        self._runs: Counter[Optimized] = Counter()

    def _see(self, optimized: Optimized) -> None:
        self._runs[optimized] += 1

    @property
    def programs(self) -> list[Summary]:
        return [_summary(optimized, runs) for optimized, runs in self._runs.items()]

    def html(self, title: str = "Compiled programs") -> str:
        """One page that needs no other file and runs no script."""
        return page(title, self.programs)

    def __str__(self) -> str:
        texts = [f"Program {at}: {summary}" for at, summary in enumerate(self.programs, 1)]
        return "\n\n".join(texts) or "No compiled program ran."


@contextmanager
def explain() -> Iterator[Explanation]:
    """Explain every program that runs inside a `with` block, native or from `torch.compile`."""
    explanation = Explanation()
    with using(WATCHERS, (*WATCHERS.get(), explanation._see)):
        yield explanation


def _summary(optimized: Optimized, runs: int) -> Summary:
    recorded, program = optimized.recorded, optimized.program
    names = Names(Program(recorded.inputs, optimized.folded + program.nodes, []))
    kept, steps = (
        [step for node in nodes for step in _steps(node, names)]
        for nodes in (optimized.folded, program.nodes)
    )
    count = sum(node.ctx.op.initializes for node in recorded.nodes)
    return Summary(count, runs, steps, kept)


def _steps(node: Node, names: Names) -> Iterator[Launch | Transfer]:
    ctx = node.ctx
    if not ctx.op.initializes:
        return
    if node.name == "region":
        call = names.call(node)
        yield Launch(ctx.place, node.name, call, "compiler", node.parts, node.source, node.note)
        return
    explained = explain_context(ctx)
    is_move = explained.choice.route == "move"
    before: list[Transfer] = []
    after: list[Transfer] = []
    for argument, step in explained.transforms:
        weight = argument in ctx.op.weights and step.kind != "number"
        reason = node.note or "the program asks for it"
        if not is_move:
            reason = f"{node.name} needs its {argument} so"
        what = f"{names.of(node.reads[0])}: " if is_move and node.reads else ""
        transfer = Transfer(
            step.kind, step.source.place, step.target.place, step.nbytes,
            f"{what}{step.source.dtype}{list(step.source.shape)}", reason, weight,
        )  # fmt: skip
        (after if argument == "out" or "back" in argument else before).append(transfer)
    yield from before
    if not is_move:
        kernel = explained.choice.kernel
        how = kernel.name if kernel else explained.choice.route
        note = node.note or explained.choice.reason
        yield Launch(ctx.place, node.name, names.call(node), how, node.parts, node.source, note)
    yield from after
