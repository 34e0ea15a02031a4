"""From calls of ops to a program."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from phisdk.core.errors import DTypeError, LimitError
from phisdk.core.meta import TensorMeta
from phisdk.core.storage import Storage
from phisdk.core.tensor import Tensor
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.tracing import placeholder, tracing
from phisdk.graph.program import MAX_OPS, Buffer, Drawn, Node, Program, Value, allocation
from phisdk.graph.scope import Scope
from phisdk.ops.random import Generator

CAPTURED = "@"
"""Starts the name of a tensor that a function used, and that no scope names."""


def check_length(count: int) -> None:
    if count > MAX_OPS:
        raise LimitError(
            f"a program may have at most {MAX_OPS:,} ops; compile the parts of this one apart"
        )


class Recorder:
    """A tracer that builds a program. Tensors with data that it meets become weights."""

    def __init__(self, scope: Scope | None = None) -> None:
        self.source = ""
        """Given to the nodes recorded from now on."""
        self._scope = Scope(parent=scope)
        self._named = {x.storage: name for name, x in self._scope.items() if type(x) is Tensor}
        self._inputs: dict[str, Value] = {}
        self._weights: set[str] = set()
        self._buffers: dict[Storage, Buffer] = {}
        self._outside: set[Storage] = set()
        self._nodes: list[Node] = []
        self._draws: list[tuple[Generator, int]] = []
        self._drawing = False

    def input(self, name: str, meta: TensorMeta, *, weight: bool = False) -> Tensor:
        """A placeholder for the program's next input."""
        tensor: Tensor = placeholder(meta)
        self._admit(name, tensor, weight)
        return tensor

    def is_input(self, tensor: Tensor) -> bool:
        return tensor.storage in self._outside

    def _admit(self, name: str, tensor: Tensor, weight: bool) -> None:
        buffer = self._buffers[tensor.storage] = Buffer()
        self._inputs[name] = Value(buffer, tensor.meta, tensor.offset)
        self._outside.add(tensor.storage)
        if weight:
            self._weights.add(name)

    def value(self, tensor: Tensor) -> Value:
        storage = tensor.storage
        if storage not in self._buffers:
            self._capture(tensor)
        return Value(self._buffers[storage], tensor.meta, tensor.offset)

    def _capture(self, tensor: Tensor) -> None:
        storage = tensor.storage
        name = self._named.get(storage)
        if name is None or name in self._inputs or self._scope[name].nbytes != storage.nbytes:
            name = f"{CAPTURED}{len(self._inputs)}"
            whole = tensor.meta.view((storage.nbytes // tensor.dtype.itemsize,))
            fills = tensor.meta.is_dense and tensor.nbytes == storage.nbytes
            self._scope[name] = tensor if fills else Tensor(whole, storage)
        self._admit(name, self._scope[name], not storage.shared)

    def draw(self, generator: Generator, count: int) -> tuple[int, int]:
        """The op that follows takes its seed and offset from `generator` on each run."""
        self._draws.append((generator, count))
        self._drawing = True
        return 0, 0

    def __call__(self, ctx: KernelContext, given: Sequence[Any], made: Sequence[Tensor]) -> None:
        check_length(len(self._nodes) + 1)
        inputs = [self.value(x) if x.__class__ is Tensor else x for x in given]
        for name in ctx.op.metadata_only:
            for slot in ctx.input_range(name):
                inputs[slot] = ctx.inputs[slot]
        if self._drawing:
            for position, name in enumerate(("seed", "offset"), 2 * len(self._draws) - 2):
                inputs[ctx.input_range(name).start] = Drawn(position)
            self._drawing = False
        fresh = not ctx.has_out or all(map(self._is_replaced, made))
        if fresh:
            self._buffers.update((tensor.storage, Buffer()) for tensor in made)
        node = Node(ctx, tuple(inputs), tuple(map(self.value, made)), self.source)
        if not ctx.op.initializes:
            self._nodes += map(allocation, node.outputs if fresh else ())
        else:
            self._nodes.append(node.rebound(has_out=False) if fresh and ctx.has_out else node)

    def _is_replaced(self, tensor: Tensor) -> bool:
        """Whether a write leaves nothing of an intermediate, which can then be a new buffer."""
        storage, meta = tensor.storage, tensor.meta
        inside = storage in self._buffers and storage not in self._outside
        return inside and meta.is_dense and meta.nbytes == storage.nbytes

    def finish(self, results: Iterable[Tensor]) -> Program:
        outputs = list(map(self.value, results))
        weights = frozenset(self._weights)
        return Program(self._inputs, self._nodes, outputs, weights, self._scope, self._draws)


def results_of(returned: Any) -> list[Tensor]:
    results = list(returned) if isinstance(returned, (tuple, list)) else [returned]
    if returned is not None and not all(isinstance(x, Tensor) for x in results):
        raise DTypeError("a program returns a tensor, a tuple of tensors or None")
    return [] if returned is None else results


def record(
    function: Callable[..., Any], *examples: Tensor | TensorMeta, scope: Scope | None = None
) -> Program:
    """What `function` does to tensors like `examples`. Nothing runs.

    Other tensors that it uses are its weights. Those in `scope` are looked up by name on each run.
    """
    recorder = Recorder(scope)
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    arguments = []
    for position, example in enumerate(examples):
        meta = getattr(example, "meta", example)
        if not isinstance(meta, TensorMeta):
            raise DTypeError(f"a program takes tensors, not {type(example).__name__}")
        name = names[position] if position < len(names) else f"#{position}"
        arguments.append(recorder.input(name, meta))
    with tracing(recorder):
        returned = function(*arguments)
    return recorder.finish(results_of(returned))
