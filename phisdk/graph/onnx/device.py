"""A device that runs ONNX. An eager op on it is a graph of one op."""

from __future__ import annotations

import importlib.util
from abc import abstractmethod
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np

from phisdk.core.device import HostDevice
from phisdk.core.errors import UnavailableError
from phisdk.core.layout import DataLayout
from phisdk.dispatch.backend import Backend
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.kernel import ANY, Arg, Launch
from phisdk.dispatch.op import find_op
from phisdk.graph.onnx.builder import OPSET, OnnxNode
from phisdk.graph.onnx.engines import CompiledGraph, Run, SharedGraph
from phisdk.graph.onnx.operators import RULES
from phisdk.graph.onnx.translation import NumberArgument, Translation
from phisdk.graph.program import Node, Value

if TYPE_CHECKING:
    import onnx

KERNEL_NAME = "onnx"


class OnnxDevice(HostDevice):
    """A device behind an ONNX compiler. Tensors stay in host memory, where its runtime reads them.

    `backend.generate(YourDevice)` gives the backend every op that ONNX can express.
    """

    survives_fork = False
    opset: ClassVar[int] = OPSET
    """The version of the standard ops that models use."""
    fixed_shapes = False
    """Set this if the compiler takes no symbolic sizes. Each shape is then compiled apart."""
    cache_key = ""
    """All that an engine depends on besides its model. Engines are kept on disk only with one."""
    custom_ops: ClassVar[Mapping[str, str]] = {}
    """For the name of a `fused_op`, the ONNX op that runs it, such as "com.acme.BiasSwish"."""

    def __init__(self, index: int) -> None:
        super().__init__(index)
        if not importlib.util.find_spec("onnx"):
            raise UnavailableError("it needs the onnx package; install phisdk's `onnx` extra")
        self.graphs: WeakValueDictionary[Hashable, SharedGraph] = WeakValueDictionary()

    def supports(self, node: OnnxNode) -> bool:
        """Whether the compiler takes this node."""
        return True

    @abstractmethod
    def compile(self, model: onnx.ModelProto) -> Any:
        """An engine for `model`. If that is `bytes`, it can be kept on disk."""

    @abstractmethod
    def load(self, engine: Any, model: onnx.ModelProto) -> Run:
        """A `run(inputs, outputs)` for an engine. `model` is its source, without weights' data."""

    @classmethod
    def register(cls, backend: Backend) -> None:
        options: dict[str, Any] = {"supports": _translates, "name": KERNEL_NAME}
        backend.formulas(**options)(_build)
        for op in map(find_op, [*RULES, *cls.custom_ops]):
            if not op.formula:
                as_given = {param.name: Arg(dtype=ANY) for param in op.inputs}
                register = backend.kernel(
                    op, layout=DataLayout.ANY, args=as_given, builds=True, **options
                )
                register(_build)


def _translate(ctx: KernelContext) -> tuple[Node, Translation]:
    inputs = [
        Value.fresh(meta) if slot in ctx.tensors else meta and NumberArgument(slot)
        for slot, meta in enumerate(ctx.inputs)
    ]
    node = Node(ctx, tuple(inputs), tuple(map(Value.fresh, ctx.outputs)))
    translation = Translation(ctx.device, {})
    translation.add(node)
    return node, translation


def _results(node: Node, translation: Translation) -> list[OnnxNode]:
    made = [translation.contents[value.buffer].node for value in node.made]
    return made + [result for _, result in translation.writes]


def _translates(ctx: KernelContext) -> bool:
    """Raises `DeclinedError`, with the reason, for a call that the device cannot take."""
    node, translation = _translate(ctx)
    for result in _results(node, translation):
        if not result.inputs:
            translation.graph.node("Identity", [result], result.shape)
    return True


def _build(ctx: KernelContext) -> Launch:
    node, translation = _translate(ctx)
    results, checks = _results(node, translation), translation.graph.checks
    graph = CompiledGraph(ctx.device, results, checks, any_shape=True)
    count = len(ctx.outputs)
    slots = {x.buffer: count + at for at, x in enumerate(node.inputs) if type(x) is Value}
    sources = [
        (slots[x.buffer], x.meta) if type(x) is Value else (count + x.slot, None)
        for x in graph.sources
    ]
    written = [*range(count), *(count + slot for slot in ctx.mutated)]

    def launch(*data: Any) -> None:
        given = [_seen_as(data[at], meta) for at, meta in sources]
        targets = [data[at] for at in written]
        outputs = [x if _can_fill(x, given) else np.empty(x.shape, x.dtype) for x in targets]
        graph(outputs, given)
        for target, output in zip(targets, outputs, strict=True):
            if output is not target:
                target[...] = output

    return launch


def _seen_as(array: Any, meta: Any) -> Any:
    """The view of an argument that the graph reads, which starts at the same element."""
    if meta is None or (array.shape == meta.shape and array.strides == meta.byte_strides):
        return array
    raw = array.view(f"V{array.itemsize}")
    return np.lib.stride_tricks.as_strided(raw, meta.shape, meta.byte_strides).view(array.dtype)


def _can_fill(target: Any, given: list[Any]) -> bool:
    return target.flags.c_contiguous and not any(np.may_share_memory(target, x) for x in given)
