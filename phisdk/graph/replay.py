"""A program as a flat list of bound launches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter, itemgetter
from types import NoneType
from typing import Any

from phisdk.core.errors import InvalidArgumentError
from phisdk.core.layout import DataLayout
from phisdk.core.meta import TensorMeta
from phisdk.core.runtime import Runtime
from phisdk.core.tensor import Tensor
from phisdk.dispatch.config import Mode
from phisdk.dispatch.discovery import get_runtime
from phisdk.dispatch.kernel import Kernel
from phisdk.dispatch.launcher import build_launch, launch_failure
from phisdk.dispatch.planner import plan
from phisdk.dispatch.tracing import placeholder
from phisdk.graph.kernels import direct_kernel, launch_for
from phisdk.graph.memory import last_uses, successions
from phisdk.graph.program import Buffer, Drawn, Node, Program, Value

Step = tuple[int, Callable[..., Any], Callable[[list[Any]], Sequence[Any]]]
"""`slots[target] = function(*pick(slots))`."""
Allocator = Callable[[TensorMeta, Runtime], Tensor]

_DISCARD = 0
_NOTHING = itemgetter(slice(0))
_NEW = object.__new__
_ARRAY = attrgetter("array")


class Replay:
    """Runs a program. With `into`, its outputs are given after its inputs, not allocated.

    `eagerly`, and for observers, each node runs just as an eager call does.
    `allocate_result` supplies the memory of the outputs that a kernel writes directly.
    """

    def __init__(
        self,
        program: Program,
        mode: Mode,
        *,
        into: bool = False,
        eagerly: bool = False,
        allocate_result: Allocator = Tensor.allocate,
    ) -> None:
        binder = _Binder(program, mode, into, eagerly or mode.observed, allocate_result)
        self.steps, self._launches = binder.steps, binder.launches
        self._rest, self._results = binder.slots[binder.given :], binder.results

    def __call__(self, given: list[Any]) -> Sequence[Tensor]:
        """`given` is the inputs, then the drawn numbers. It is emptied, to free them early."""
        slots = [None, *given, *self._rest]
        given.clear()
        try:
            for target, function, pick in self.steps:
                slots[target] = function(*pick(slots))
            return self._results(slots)
        except Exception as error:
            if known := self._launches.get(pick):
                raise launch_failure(known[0].ctx, known[1], error)  # noqa: B904 (it has a cause)
            raise
        finally:
            # A traceback holds this frame.
            slots.clear()


def runs_directly(node: Node, mode: Mode) -> Kernel | None:
    """The node's kernel, if a launch is all that the call takes."""
    elementwise = node.ctx.op.pointwise or node.name == "fused"
    for target in node.updates:
        shared = [value for value in node.reads if value.buffer is target.buffer]
        alone = len(shared) == (not node.ctx.has_out)
        if not alone and not (elementwise and _is_plain_update(node, target, shared)):
            return None
    return direct_kernel(node.ctx, mode)


def _is_plain_update(node: Node, target: Value, shared: list[Value]) -> bool:
    return set(shared) == {target} and not node.ctx.formula.axes


class _Binder:
    def __init__(
        self, program: Program, mode: Mode, into: bool, eagerly: bool, allocate_result: Allocator
    ) -> None:
        self.mode, self.allocate_result = mode, allocate_result
        outside = [*program.inputs.values(), *(program.outputs if into else ())]
        self.first_draw = 1 + len(outside)
        self.given = self.first_draw + 2 * len(program.draws)
        self.slots: list[Any] = [None] * self.given
        self.steps: list[Step] = []
        self.launches: dict[Any, tuple[Node, Kernel]] = {}
        self.plans: dict[Any, Callable[..., Any]] = {}
        self.bases = {value.buffer: (slot, value) for slot, value in enumerate(outside, 1)}
        """For each buffer, the slot of a tensor over its memory, and the view that this is."""
        self.views: defaultdict[int, dict[Any, int]] = defaultdict(dict)

        nodes = program.nodes
        kernels = [None if eagerly else runs_directly(node, mode) for node in nodes]
        # An eager call may keep a transformed copy of an input, which reuse would make stale.
        reusable = {value.buffer for node in nodes for value in node.made} - self.bases.keys()
        for node, kernel in zip(nodes, kernels, strict=True):
            if not kernel and node.ctx.op.initializes:
                reusable -= {value.buffer for value in (*node.reads, *node.outputs)}
        self.heirs = successions(program, reusable)
        self.becomes_result = program.returned()
        for heir, buffer in reversed(self.heirs.items()):
            if heir in self.becomes_result:
                self.becomes_result.add(buffer)
        lasting = {*self.heirs.values(), *(program.inputs[x].buffer for x in program.weights)}
        dying = defaultdict(list)
        for buffer, position in last_uses(program).items():
            if buffer not in lasting:
                dying[position].append(buffer)

        for position, (node, kernel) in enumerate(zip(nodes, kernels, strict=True)):
            if kernel:
                self.launch(node, kernel)
            elif node.name == "region":
                self.launch(node, _region_kernel(node))
            elif node.ctx.op.initializes:
                self.call(node)
            else:
                self.allocate(node)
            for buffer in dying[position]:
                self.release(buffer)
        self.results = _picker([self.tensor(value) for value in program.outputs])

    def step(self, function: Callable[..., Any], *arguments: int) -> int:
        target = self.constant(None)
        self.steps.append((target, function, _picker(arguments)))
        return target

    def constant(self, value: Any) -> int:
        self.slots.append(value)
        return len(self.slots) - 1

    def allocate(self, node: Node) -> None:
        for value in node.made:
            if value.buffer in self.heirs:
                self.bases[value.buffer] = self.bases[self.heirs[value.buffer]]
            elif value.buffer not in self.bases:
                is_result = value.buffer in self.becomes_result
                allocate = self.allocate_result if is_result else Tensor.allocate
                make = partial(allocate, value.meta, get_runtime(value.meta.place))
                self.bases[value.buffer] = self.step(make), value

    def release(self, buffer: Buffer) -> None:
        base = self.bases[buffer][0]
        self.steps += [(slot, NoneType, _NOTHING) for slot in (base, *self.views[base].values())]

    def tensor(self, value: Value, array: bool = False) -> int:
        base, whole = self.bases[value.buffer]
        shift = value.start - whole.start
        is_whole = value.meta is whole.meta and not shift
        if is_whole and not array:
            return base
        views, key = self.views[base], (value.meta, shift, array)
        if key not in views:
            view = _ARRAY if is_whole else _viewer(whole.meta, value.meta, shift, array)
            views[key] = self.step(view, base)
        return views[key]

    def argument(self, x: Any, array: bool = False) -> int:
        if x.__class__ is Value:
            return self.tensor(x, array)
        return self.first_draw + x.position if x.__class__ is Drawn else self.constant(x)

    def launch(self, node: Node, kernel: Kernel) -> None:
        self.allocate(node)
        for value in node.updates:
            self.steps.append((_DISCARD, _touch, _picker([self.bases[value.buffer][0]])))
        arrays = node.ctx.runtime.arrays is not None and node.name != "region"
        pick = _picker([self.argument(x, arrays) for x in (*node.outputs, *node.inputs)])
        if node.name == "region":
            launch = build_launch(node.ctx, kernel, self.mode.observed)
        else:
            launch = launch_for(node.ctx, kernel)
        self.steps.append((_DISCARD, launch, pick))
        self.launches[pick] = node, kernel

    def call(self, node: Node) -> None:
        if any(value.buffer in self.bases for value in node.made):
            self.allocate(node)
            node = node.rebound(has_out=True)
        ctx = node.ctx
        if ctx not in self.plans:
            self.plans[ctx] = plan(ctx, self.mode)
        inputs = [placeholder(x) if isinstance(x, TensorMeta) else x for x in node.inputs]
        arguments = map(self.argument, [*inputs, *(node.outputs if ctx.has_out else ())])
        result = self.step(self.plans[ctx], *arguments)
        if len(node.made) == 1:
            self.bases[node.made[0].buffer] = result, node.made[0]
            return
        for position, value in enumerate(node.made):
            self.bases[value.buffer] = self.step(itemgetter(position), result), value
        self.steps.append((result, NoneType, _NOTHING))


def _region_kernel(node: Node) -> Kernel:
    ctx = node.ctx
    return Kernel(
        "compiler", ctx.place.backend, ctx.op, (), DataLayout.ANY, lambda c: c.attrs["launch"]
    )


def _picker(slots: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(slots) > 1:
        return itemgetter(*slots)
    return itemgetter(slice(slots[0], slots[0] + 1)) if slots else _NOTHING


def _touch(tensor: Tensor) -> None:
    tensor.storage.touch()


def _viewer(whole: TensorMeta, meta: TensorMeta, shift: int, array: bool) -> Callable[..., Any]:
    """From a tensor like `whole` to a view `shift` bytes further on."""
    old, new, arrays = whole.dtype.itemsize, meta.dtype.itemsize, get_runtime(meta.place).arrays
    if new > old:

        def wider_view(x: Tensor) -> Any:
            offset, misalignment = divmod(x.offset * old + shift, new)
            if misalignment:
                raise InvalidArgumentError(f"{x.meta} is not aligned for {meta.dtype}")
            view = Tensor(meta, x.storage, offset)
            return view.array if array else view

        return wider_view
    if array and arrays:
        return lambda x: arrays.view(x.storage.handle, meta, (x.offset * old + shift) // new)
    if arrays:
        return lambda x: Tensor(meta, x.storage, (x.offset * old + shift) // new)

    def opaque_view(x: Tensor) -> Tensor:
        view = _NEW(Tensor)
        view.meta, view._storage, view.array = meta, x._storage, None
        view.offset = (x.offset * old + shift) // new
        return view

    return opaque_view
