"""What the recognisers of spelled-out forms share: looking back, and putting calls in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from phisdk.core.errors import PhiError
from phisdk.core.meta import TensorMeta
from phisdk.core.tensor import Tensor
from phisdk.dispatch.config import Mode
from phisdk.dispatch.discovery import get_backend
from phisdk.dispatch.op import OPS
from phisdk.dispatch.selection import select
from phisdk.dispatch.tracing import tracing
from phisdk.graph.inlining import splice
from phisdk.graph.program import Node, Program, Value
from phisdk.graph.recent import like_a_plan
from phisdk.graph.recording import Recorder


class Matcher:
    def __init__(self, program: Program, mode: Mode) -> None:
        self.mode = mode
        self.updated = program.updated()
        self.makers = program.producers()
        self.uses = Counter(x for node in program.nodes for x in {y.buffer for y in node.reads})
        self.uses.update(program.returned())

    def maker(self, value: Any, *names: str, shared: bool = False) -> Node | None:
        """The op among `names` that made `value`, reshaped at most, for this one use."""
        if type(value) is not Value or value.buffer in self.updated:
            return None
        node, whole = self.makers.get(value.buffer, (None, value))
        if node is None or node.name not in names or whole is not node.outputs[0]:
            return None
        mine, theirs = value.meta, whole.meta
        reshaped = mine.is_contiguous and theirs.is_contiguous and mine.numel == theirs.numel
        same = reshaped or (mine.shape == theirs.shape and mine.has_strides(theirs.strides))
        alone = shared or self.uses[value.buffer] == 1
        unchanged = same and mine.dtype is theirs.dtype
        return node if unchanged and alone and self.can_replace(node) else None

    def exact_maker(self, value: Any, *names: str, shared: bool = False) -> Node | None:
        node = self.maker(value, *names, shared=shared)
        return node if node and node.outputs[0].meta.shape == value.meta.shape else None

    def can_replace(self, node: Node) -> bool:
        """Whether it does no more than its name says, on inputs that are never written to."""
        local = all(x.meta.place is node.ctx.place for x in (*node.reads, *node.outputs))
        constant = self.updated.isdisjoint([x.buffer for x in node.reads])
        return bool(node.made) and local and constant and not node.casts_its_result

    def has_kernel(self, node: Node, name: str) -> bool:
        return bool(get_backend(node.ctx.place).kernels(OPS[name]))

    def replacement(
        self, root: Node, function: Callable[..., Any], *arguments: Any, needs: str = ""
    ) -> list[Node] | None:
        """`function(*arguments)` instead of `root`, if the op that it `needs` gets a kernel."""
        given = tuple(x.meta if type(x) is Value else x for x in arguments)
        template = recorded(function, given)
        if template is None:
            return None
        new, old = template.outputs[0].meta, root.outputs[0].meta
        if new.shape != old.shape or new.dtype is not old.dtype:
            return None
        for node in template.nodes:
            if node.name == needs and not select(node.ctx, self.mode).kernel:
                return None
        single = Node(root.ctx, root.inputs, root.outputs[:1], root.source)
        nodes = splice(template, [x for x in arguments if type(x) is Value], single)
        self.makers.update((x.buffer, (node, x)) for node in nodes for x in node.made)
        return nodes


@like_a_plan
def recorded(function: Callable[..., Tensor], given: tuple[Any, ...]) -> Program | None:
    """What `function` does to tensors with the metas among `given`; None if it refuses them."""
    recorder = Recorder()
    arguments = [
        recorder.input(f"#{at}", x) if isinstance(x, TensorMeta) else x
        for at, x in enumerate(given)
    ]
    try:
        with tracing(recorder):
            return recorder.finish([function(*arguments)])
    except PhiError:
        return None


def either_way(node: Node) -> Iterator[tuple[Any, Any]]:
    """The operands of a plain `add` or `mul`, in both orders."""
    first, second, *scale = node.inputs
    if all(alpha is None or alpha == 1 for alpha in scale):
        yield from ((first, second), (second, first))


def is_number(value: Any) -> bool:
    return type(value) in (int, float)
