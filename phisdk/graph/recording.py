"""From calls of ops to a program."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from phisdk.core.errors import DTypeError, LimitError, PreconditionError
from phisdk.core.meta import TensorMeta
from phisdk.core.storage import Storage
from phisdk.core.tensor import Tensor
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.tracing import placeholder, tracing
from phisdk.graph.indexing import followed
from phisdk.graph.program import MAX_OPS, Buffer, Drawn, Node, Program, Value, allocation
from phisdk.graph.scope import MISSING, Lookup, Scope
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
        self._scope = Scope() if scope is None else scope
        self._captured: dict[str, Tensor] = {}
        self._named: defaultdict[Storage, list[str]] = defaultdict(list)
        for name in self._scope:
            if type(variable := self._scope.stored(name)) is Tensor:
                self._named[variable.storage].append(name)
        self._stand_ins: dict[str, Tensor] = {}
        self._variables: dict[str, str] = {}
        self._lookups: list[Lookup] = []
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

    def look_up(self, scope: Scope, name: str) -> Any:
        """What `scope[name]` gives the function: for a variable of the program, a placeholder."""
        owner = scope.owner(name)
        variable = MISSING if owner is None else scope.stored(name)
        if type(variable) is Tensor and owner is self._scope.owner(name):
            return self._stand_in(name)
        self._lookups.append(Lookup(scope, name, variable))
        return scope.stored(name)

    def check_assignment(self, scope: Scope, name: str) -> None:
        if any(scope is own for own in self._scope.lineage()):
            raise PreconditionError(
                f"a compiled function cannot replace or delete the variable {name!r}, since it "
                "runs only once; write into the tensor with ops.copy_"
            )

    def _stand_in(self, name: str) -> Tensor:
        """Each name is an input of its own, whatever memory the variables share for now."""
        if name not in self._stand_ins:
            variable, label = self._scope.stored(name), name
            if label in self._inputs or label.startswith(CAPTURED):
                label = f"scope[{name!r}]"
                self._variables[label] = name
            weight = not variable.storage.shared
            self._stand_ins[name] = self.input(label, variable.meta, weight=weight)
        return self._stand_ins[name]

    def _in_variable(self, tensor: Tensor) -> Value | None:
        """A tensor that the function got without a look-up, as a view of the variable it is in."""
        names = self._named.get(tensor.storage, ())
        variables = {name: self._scope.stored(name) for name in names}
        for name in sorted(names, key=lambda x: (variables[x] is not tensor, variables[x].numel)):
            if view := _view_of(variables[name], tensor):
                return view.moved(self._buffers[self._stand_in(name).storage])
        return None

    def value(self, tensor: Tensor) -> Value:
        storage = tensor.storage
        if storage in self._named and (view := self._in_variable(tensor)):
            return view
        if storage not in self._buffers:
            self._capture(tensor)
        return Value(self._buffers[storage], tensor.meta, tensor.offset)

    def _capture(self, tensor: Tensor) -> None:
        storage, name = tensor.storage, f"{CAPTURED}{len(self._inputs)}"
        whole = tensor.meta.view((storage.nbytes // tensor.dtype.itemsize,))
        fills = tensor.meta.is_dense and tensor.nbytes == storage.nbytes
        self._captured[name] = tensor if fills else Tensor(whole, storage)
        self._admit(name, self._captured[name], not storage.shared)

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
        # An empty slice of an empty tensor may still have an offset.
        return inside and meta.is_dense and meta.nbytes == storage.nbytes and not tensor.offset

    def finish(self, results: Iterable[Tensor]) -> Program:
        outputs = list(map(self.value, results))
        return Program(
            self._inputs,
            self._nodes,
            outputs,
            frozenset(self._weights),
            self._scope.child(self._captured),
            self._draws,
            variables=self._variables,
            # What the function itself assigned to afterwards was its own scratch space.
            lookups=[lookup for lookup in self._lookups if lookup.holds()],
        )


def _view_of(variable: Tensor, tensor: Tensor) -> Value | None:
    """`tensor`, counted from the start of `variable`, if it shows only elements of that."""
    buffer = Buffer()
    whole, view = (Value(buffer, x.meta, x.offset) for x in (variable, tensor))
    if view == whole:
        return Value(buffer, view.meta)
    if not whole.meta.is_dense:
        return followed(view, whole, Value(buffer, whole.meta))
    inside = whole.start <= view.start and view.end <= whole.end
    aligned = whole.start % view.meta.dtype.itemsize == 0
    return view.moved(buffer, -whole.start) if inside and aligned else None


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
