"""A program: a list of op calls on strided views of buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

from phisdk.core.layout import DataLayout
from phisdk.core.meta import TensorMeta
from phisdk.core.place import Place
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.discovery import get_runtime
from phisdk.dispatch.op import OPS
from phisdk.dispatch.plan_cache import registry_epoch
from phisdk.graph.recent import like_a_plan
from phisdk.graph.scope import Lookup, Scope
from phisdk.ops.random import Generator

MAX_OPS = 100_000
"""The most ops that one program may record."""


class Buffer:
    """The identity of a block of memory. One node makes it, or it is an input.

    Almost every buffer is assigned once. A write to part of one, or to an input, stays in place.
    """

    __slots__ = ()


class Value(NamedTuple):
    """A view of a buffer, `offset` elements in."""

    buffer: Buffer
    meta: TensorMeta
    offset: int = 0

    @classmethod
    def fresh(cls, meta: TensorMeta) -> Value:
        return cls(Buffer(), meta)

    @property
    def start(self) -> int:
        """The first byte."""
        return self.offset * self.meta.dtype.itemsize

    @property
    def end(self) -> int:
        return (self.offset + self.meta.span) * self.meta.dtype.itemsize

    def seen_as(self, meta: TensorMeta) -> Value:
        return Value(self.buffer, meta, self.offset)

    def moved(self, buffer: Buffer, nbytes: int = 0) -> Value:
        """The same view of another buffer, `nbytes` further on."""
        return Value(buffer, self.meta, self.offset + nbytes // self.meta.dtype.itemsize)


class Drawn(NamedTuple):
    """A seed or an offset that each run takes afresh: `position` among the program's draws."""

    position: int


@dataclass(eq=False, slots=True)
class Node:
    """One call. `inputs` follow `ctx.inputs`: values, numbers, None, or a meta that is not read.

    With `ctx.has_out` it writes into `outputs`. Otherwise it makes them, each a whole buffer.
    """

    ctx: KernelContext
    inputs: tuple[Any, ...]
    outputs: tuple[Value, ...]
    source: str = ""
    """Where in the user's model it comes from."""
    note: str = ""
    """Why it exists, or runs where it does."""
    parts: tuple[str, ...] = ()
    """The ops that it was fused from."""
    reads: list[Value] = field(init=False)
    updates: list[Value] = field(init=False)
    """What it writes in place."""

    def __post_init__(self) -> None:
        self.reads = [x for x in self.inputs if x.__class__ is Value]
        self.updates = [self.inputs[slot] for slot in self.ctx.mutated]
        if self.ctx.has_out:
            self.updates += self.outputs

    @property
    def name(self) -> str:
        return self.ctx.op.name

    @property
    def made(self) -> tuple[Value, ...]:
        return () if self.ctx.has_out else self.outputs

    @property
    def casts_its_result(self) -> bool:
        """Whether it was given an `out` of another dtype than the op computes."""
        return self.ctx.result_dtypes != tuple([value.meta.dtype for value in self.outputs])

    def rebound(
        self,
        inputs: Iterable[Any] | None = None,
        outputs: Iterable[Value] | None = None,
        *,
        place: Place | None = None,
        has_out: bool | None = None,
    ) -> Node:
        """The same call on values with other strides or on another place."""
        ctx = self.ctx
        inputs = self.inputs if inputs is None else tuple(inputs)
        outputs = self.outputs if outputs is None else tuple(outputs)
        pairs = zip(inputs, ctx.inputs, strict=True)
        metas = tuple([x.meta if x.__class__ is Value else meta for x, meta in pairs])
        has_out = ctx.has_out if has_out is None else has_out
        ctx = _varied(ctx, metas, tuple([x.meta for x in outputs]), place or ctx.place, has_out)
        return Node(ctx, inputs, outputs, self.source, self.note, self.parts)

    def mapped(self, change: Callable[[Value], Value]) -> Node:
        inputs = [change(x) if x.__class__ is Value else x for x in self.inputs]
        return self.rebound(inputs, map(change, self.outputs))


@lru_cache(maxsize=8192)
def _varied(
    ctx: KernelContext, inputs: Any, outputs: Any, place: Place, has_out: bool
) -> KernelContext:
    """Equal calls share one context, and so one selection and one kernel."""
    if (inputs, outputs, place, has_out) == (ctx.inputs, ctx.outputs, ctx.place, ctx.has_out):
        return ctx
    attrs = ctx.attrs | {"place": place} if "place" in ctx.attrs else ctx.attrs
    runtime = get_runtime(place)
    return ctx.replace(
        runtime=runtime, inputs=inputs, outputs=outputs, attrs=attrs, has_out=has_out
    )


@like_a_plan
def _creation(target: TensorMeta, source: TensorMeta | None, has_out: bool) -> KernelContext:
    attrs: dict[str, Any] = {"shape": target.shape, "dtype": target.dtype, "place": target.place}
    attrs["layout"] = None if source else DataLayout.NCHW
    op, inputs = (OPS["copy"], (source,)) if source else (OPS["empty"], ())
    ranges, runtime = (range(1),) * len(inputs), get_runtime(target.place)
    return KernelContext(
        op, runtime, target.dtype, inputs, ranges, attrs, (target,), has_out, (target.dtype,)
    )


def allocation(value: Value) -> Node:
    return Node(_creation(value.meta, None, False), (), (value,))


def copying(source: Value, target: Value, note: str = "", *, has_out: bool = False) -> Node:
    return Node(_creation(target.meta, source.meta, has_out), (source,), (target,), note=note)


@dataclass(eq=False)
class Program:
    """`nodes` in the order in which they run, from named `inputs` to `outputs`."""

    inputs: dict[str, Value]
    nodes: list[Node]
    outputs: list[Value]
    weights: frozenset[str] = frozenset()
    """The inputs that seldom change, so that what is derived from them is worth keeping."""
    scope: Scope = field(default_factory=Scope)
    """Holds the inputs that a caller does not pass."""
    draws: Sequence[tuple[Generator, int]] = ()
    """The random streams that a run draws from, and how much."""
    spent: frozenset[str] = frozenset()
    """The inputs that nothing needs afterwards, whose memory is freed at their last use."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """For an input that a parameter has deprived of its name in `scope`, that name."""
    lookups: Sequence[Lookup] = ()
    """What it read from scopes as constants. It holds only while they stay the same."""
    epoch: int = field(default_factory=registry_epoch)
    """The registry epoch in which its nodes' contexts were made."""

    def with_nodes(self, nodes: Iterable[Node]) -> Program:
        return replace(self, nodes=list(nodes))

    def up_to_date(self) -> Program:
        """The program with contexts that remember no selection from an earlier registry epoch."""
        if self.epoch == registry_epoch():
            return self
        stale = {node.ctx for node in self.nodes}
        fresh = {ctx: ctx.replace(runtime=get_runtime(ctx.place)) for ctx in stale}
        nodes = [replace(node, ctx=fresh[node.ctx]) for node in self.nodes]
        return replace(self, nodes=nodes, epoch=registry_epoch())

    def updated(self) -> set[Buffer]:
        """The buffers that some node writes in place."""
        return {value.buffer for node in self.nodes for value in node.updates}

    def returned(self) -> set[Buffer]:
        return {value.buffer for value in self.outputs}

    def producers(self) -> dict[Buffer, tuple[Node, Value]]:
        """The node that makes each buffer, and the value that it writes."""
        return {value.buffer: (node, value) for node in self.nodes for value in node.made}

    def __len__(self) -> int:
        return len(self.nodes)

    def __str__(self) -> str:
        names = Names(self)
        lines = [f"{name}: {value.meta}" for name, value in self.inputs.items()]
        lines += [names.call(node) for node in self.nodes]
        return "\n".join([*lines, f"return {', '.join(map(names.of, self.outputs))}"])


class Names:
    """How a program's values and calls are written."""

    def __init__(self, program: Program) -> None:
        self._whole = {value.buffer: (name, value) for name, value in program.inputs.items()}
        made = (value for node in program.nodes for value in node.made)
        self._whole |= {value.buffer: (f"%{i}", value) for i, value in enumerate(made)}

    def of(self, value: Any) -> str:
        if not isinstance(value, Value):
            return "drawn" if isinstance(value, Drawn) else repr(value)
        name, whole = self._whole[value.buffer]
        if value == whole:
            return name
        shift = f"+{value.offset - whole.offset}" if value.offset != whole.offset else ""
        return f"{name}{shift}{list(value.meta.shape)}"

    def call(self, node: Node) -> str:
        ctx = node.ctx
        hidden = (*ctx.op.resolved, "body", "place", "launch", "observed")
        shown = [self.of(x) for x in node.inputs if x is not None]
        shown += [
            f"{name}={value}"
            for name, value in ctx.attrs.items()
            if name not in hidden and not ctx.is_default(name)
        ]
        text = f"{node.name}({', '.join(shown)})"
        if ctx.has_out or not node.outputs:
            return f"{', '.join(map(self.of, node.updates))} <- {text}"
        made = (f"{self.of(x)}: {x.meta.dtype}{list(x.meta.shape)}" for x in node.outputs)
        return f"{', '.join(made)} = {text}"
