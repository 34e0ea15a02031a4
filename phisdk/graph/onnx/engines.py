"""Compiling a graph once for all the shapes and processes that can share it, and running it."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phisdk.codegen.cache import DiskCache
from phisdk.core.host import host_number
from phisdk.graph.constants import EnginesByWeights, Weights
from phisdk.graph.onnx.builder import INPUT, WEIGHT, Check, OnnxNode
from phisdk.graph.onnx.structure import (
    Structure,
    SymbolicSizes,
    all_symbolic,
    flatten,
    generalized,
)

Arrays = Mapping[str, NDArray[Any]]
Run = Callable[[Arrays, Arrays], Any]
"""`run(inputs, outputs)` fills the outputs. All are C-contiguous arrays, by name."""

DISK_LIMIT = 8 << 30
MOST_WEIGHT_BYTES = (2 << 30) - (64 << 20)
"""An ONNX model holds less than 2 GiB. Weights that do not fit are passed as inputs."""


@dataclass(eq=False)
class _Engine:
    sizes: SymbolicSizes
    inputs: dict[str, int]
    run: Run


class SharedGraph:
    """What the translations that have one structure share."""

    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        self.engines: EnginesByWeights[_Engine] = EnginesByWeights()


class CompiledGraph:
    """One translation. `sources` lists what a call must be given, in order.

    With `any_shape`, its first engine already takes every shape, as suits a single op.
    """

    def __init__(
        self,
        device: Any,
        results: Sequence[OnnxNode],
        checks: Sequence[Check],
        *,
        any_shape: bool = False,
    ) -> None:
        structure, self._sizes, sources = flatten([*results, *(x.passed for x in checks)])
        self._device, self._any_shape = device, any_shape and not device.fixed_shapes
        key = structure, self._sizes if device.fixed_shapes else ()
        self._shared: SharedGraph = device.graphs.setdefault(key, SharedGraph(structure))
        self.sources = list(sources.values())
        self._slots = {at: slot for slot, at in enumerate(sources)}
        self._weights = [
            (at, slot)
            for at, slot in self._slots.items()
            if structure.entries[at].op_type == WEIGHT
        ]
        self._checks = [(x.passed.shape, x.error, x.message) for x in checks]
        self._names = [f"output{at}" for at in range(len(structure.outputs))]
        self._covered_by: SymbolicSizes | None = None
        self._literals: dict[int, NDArray[Any]] = {}

    def __call__(
        self, outputs: Sequence[NDArray[Any]], given: Sequence[Any], tensors: Sequence[Any] = ()
    ) -> None:
        """`given` has an array or a number for each source, and `tensors` any weight's tensor.

        Outputs must be contiguous, and apart from the inputs.
        """
        weights = {at: tensors[slot] for at, slot in self._weights}
        engine = self._shared.engines.get(weights, self._covering)
        inputs = {name: self._input(at, given) for name, at in engine.inputs.items()}
        verdicts = [np.empty(shape, np.int32) for shape, _, _ in self._checks]
        engine.run(inputs, dict(zip(self._names, [*outputs, *verdicts], strict=True)))
        for passed, (_, error, message) in zip(verdicts, self._checks, strict=True):
            if not passed.item():
                raise error(message)

    def _input(self, at: int, given: Sequence[Any]) -> NDArray[Any]:
        if at not in self._slots:
            return self._literals[at]
        value = given[self._slots[at]]
        if isinstance(value, np.ndarray):
            return np.asarray(value, order="C")
        return host_number(value, self._shared.structure.entries[at].dtype)

    def _covering(self, constants: Weights, engine: _Engine | None) -> _Engine:
        """`engine` if it takes this graph's sizes, or else one that takes both's."""
        if engine and engine.sizes is self._covered_by:
            return engine
        if engine:
            sizes = generalized(engine.sizes, self._sizes)
        else:
            sizes = all_symbolic(self._sizes) if self._any_shape else self._sizes
        if engine is None or sizes != engine.sizes:
            engine = _build(self._device, self._shared.structure, sizes, constants)
        self._literals |= _varying_literals(self._shared.structure, self._sizes, engine)
        self._covered_by = engine.sizes
        return engine


def _varying_literals(
    structure: Structure, sizes: SymbolicSizes, engine: _Engine
) -> dict[int, NDArray[Any]]:
    from phisdk.graph.onnx.model import literal_array

    wanted = set(engine.inputs.values())
    return {
        at: literal_array(entry, own)
        for at, (entry, own) in enumerate(structure.split(sizes))
        if at in wanted and entry.op_type not in (INPUT, WEIGHT)
    }


def _build(device: Any, structure: Structure, sizes: SymbolicSizes, constants: Weights) -> _Engine:
    from phisdk.graph.onnx.model import ModelWriter

    arrays, room = {}, MOST_WEIGHT_BYTES
    for at, weight in constants.items():
        if weight.nbytes <= room:
            arrays[at], room = weight.array, room - weight.nbytes
    writer = ModelWriter(structure, sizes, arrays)
    model, key, cache = writer.model, "", _disk_cache()
    if device.cache_key:
        key = _key(device, model.SerializeToString(), arrays)
        if (saved := cache.get(key)) is not None:
            # An engine that no longer loads is compiled again.
            with contextlib.suppress(Exception):
                return _Engine(sizes, writer.inputs, device.load(saved, model))
    compiled = device.compile(writer.with_weights(arrays))
    engine = _Engine(sizes, writer.inputs, device.load(compiled, model))
    if key and isinstance(compiled, bytes):
        cache.put(key, compiled)
    return engine


def _key(device: Any, model: bytes, arrays: Mapping[int, NDArray[Any]]) -> str:
    digest = hashlib.sha256(model)
    for array in arrays.values():
        digest.update(array.ravel().view(np.uint8).data)
    kind = type(device)
    return repr((kind.__module__, kind.__qualname__, device.cache_key, digest.hexdigest()))


def _disk_cache() -> DiskCache:
    """Engines hold whole models, so they have their own folder and do not evict kernels."""
    cache = DiskCache(DISK_LIMIT)
    cache.folder = cache.folder.with_name("engines")
    return cache
