"""Recording a run of ATen calls as a program, through the table that eager calls use."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from phisdk.core.errors import LimitError, PhiError
from phisdk.core.meta import TensorMeta
from phisdk.core.shapes import strides_in_order
from phisdk.core.tensor import Tensor
from phisdk.dispatch.tracing import tracing
from phisdk.graph.program import Program
from phisdk.graph.recording import Recorder
from phisdk.ops.creation import copy, copy_
from phisdk.torch.arguments import map_tensors
from phisdk.torch.aten import LOWERINGS, READS_DATA, VIEWS, Decline
from phisdk.torch.aten._arguments import empty_strided
from phisdk.torch.compile import attention, custom_ops
from phisdk.torch.compile.expectations import Expected
from phisdk.torch.compile.memory import Memory
from phisdk.torch.compile.random import stream_of
from phisdk.torch.tensors import DATA_TYPES

aten = torch.ops.aten
_CROSS_DEVICES = (aten._to_copy.default, aten.copy_.default, aten.copy.default)
_ADDRESS_STORAGE = (aten.as_strided.default, aten.as_strided_scatter.default)
SIZES: dict[Any, Callable[..., Any]] = {
    aten.sym_size.int: lambda x, dim: x.shape[dim],
    aten.sym_stride.int: lambda x, dim: x.strides[dim],
    aten.sym_numel.default: lambda x: x.numel,
}


class Reference:
    """An argument that is an input or an earlier result, by its position among both."""

    __slots__ = ("position",)

    def __init__(self, position: int) -> None:
        self.position = position

    def __repr__(self) -> str:
        return f"%{self.position}"


class Call(NamedTuple):
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    expected: Any


class Unlowered(Exception):
    """The call at `position` must be left to PyTorch."""

    def __init__(self, position: int, reason: str) -> None:
        super().__init__(reason)
        self.position = position


def lowering_of(target: Any) -> Callable[..., Any] | None:
    if target in READS_DATA:
        return None
    tables = LOWERINGS, attention.LOWERINGS, custom_ops.LOWERINGS
    return next((table[target] for table in tables if target in table), None)


@cache
def _draws(lowering: Callable[..., Any]) -> bool:
    return "generator" in inspect.signature(lowering).parameters


def lower(
    calls: Sequence[Call],
    sources: Sequence[str],
    inputs: Sequence[tuple[str, Any, bool]],
    results: Sequence[int],
    memory: Memory,
) -> Program:
    """Each input has a name, a tensor's meta or a number, and whether it is a weight."""
    recorder = Recorder()
    values = [
        recorder.input(name, given, weight=weight) if isinstance(given, TensorMeta) else given
        for name, given, weight in inputs
    ]
    with tracing(recorder):
        for position, (call, source) in enumerate(zip(calls, sources, strict=True)):
            recorder.source = source
            try:
                values.append(_lowered(call, values, recorder, memory))
            except LimitError:
                raise
            except (Decline, PhiError) as error:
                # PyTorch has the last word: it runs the call some other way, or raises.
                raise Unlowered(position, str(error)) from None
    return recorder.finish(values[position] for position in results)


def _lowered(call: Call, values: list[Any], recorder: Recorder, memory: Memory) -> Any:
    def resolve(x: Any) -> Any:
        if isinstance(x, (list, tuple)):
            return [resolve(item) for item in x]
        if isinstance(x, torch.device):
            return memory.place_of(x)
        return values[x.position] if isinstance(x, Reference) else x

    target, args = call.target, resolve(call.args)
    options = {name: resolve(x) for name, x in call.kwargs.items()}
    if target in _ADDRESS_STORAGE and recorder.is_input(args[0]):
        raise Decline("it addresses the storage of an input")
    lowering = lowering_of(target)
    if lowering is None or target in VIEWS:
        return (VIEWS.get(target) or SIZES.get(target, target))(*args, **options)

    several = not isinstance(call.expected, Expected)
    first = next(filter(None, call.expected or ()), None) if several else call.expected
    if first and target not in _CROSS_DEVICES:
        # As in an eager call, CPU scalars and indices join the others.
        place = memory.place_of(first.device)
        args = map_tensors(operator.methodcaller("to", place), args, Tensor)
        if _draws(lowering):
            options["generator"] = stream_of(first.device)
    made = lowering(*args, **options)
    if target is aten.copy_.default or made is None:
        return made
    taken = set()
    map_tensors(lambda x: taken.add(x.storage), args, Tensor)
    if several:
        pairs = zip(made, call.expected, strict=False)
        return [_as_expected(x, expected, taken, memory) for x, expected in pairs]
    return _as_expected(made, call.expected, taken, memory)


def _as_expected(x: Any, expected: Expected | None, taken: set[Any], memory: Memory) -> Any:
    """A result with memory of its own, laid out as the views that follow assume."""
    if expected is None or not isinstance(x, Tensor):
        return x
    place, dtype = memory.place_of(expected.device), DATA_TYPES[expected.dtype]
    if expected.order is None or len(expected.order) != x.ndim:
        x = copy(x) if x.storage in taken else x.to(place, dtype)
    else:
        meta = TensorMeta(place, dtype, x.shape, strides_in_order(x.shape, expected.order))
        alike = x.place is place and x.dtype is dtype and x.meta.has_strides(meta.strides)
        if not alike or x.offset or x.storage in taken:
            x = copy_(empty_strided(x.shape, meta.strides, dtype, place), x)
        x = x if x.meta is meta else x.with_meta(meta)
    taken.add(x.storage)
    return x
