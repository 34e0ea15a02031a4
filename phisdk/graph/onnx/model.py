"""Writing a graph as an ONNX model. The only module that imports `onnx`."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from phisdk.core.dtype import DataType
from phisdk.graph.onnx.builder import CONSTANT, INPUT, NUMBER, OPSET, SIZES, WEIGHT
from phisdk.graph.onnx.structure import Entry, Size, Structure, SymbolicSizes

_IR_VERSION = 9


def _element_type(dtype: DataType) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype.numpy)


def _described(name: str, dtype: DataType, shape: Sequence[Any]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _element_type(dtype), shape)


def literal_array(entry: Entry, sizes: Sequence[Size]) -> NDArray[Any]:
    """The values of a `NUMBER`, `SIZES` or `CONSTANT` entry."""
    if entry.op_type == NUMBER:
        return np.frombuffer(bytearray(sizes[0]), entry.dtype.numpy).reshape(())
    return np.array(entry.fixed or sizes, np.int64)


class ModelWriter:
    """`model` lacks the data of its weights. `constants` are the entries that are such weights."""

    def __init__(
        self, structure: Structure, sizes: SymbolicSizes, constants: Container[int]
    ) -> None:
        self.model = onnx.ModelProto(ir_version=_IR_VERSION, producer_name="phisdk")
        self.inputs: dict[str, int] = {}
        """The entry that each of the model's inputs is."""
        self._graph, self._names = self.model.graph, list[str]()
        self._graph.name = "region"
        self._literals: dict[Any, str] = {}
        self._weights: dict[str, int] = {}
        entries = list(structure.split(sizes))
        self._shapes = {x.inputs[1] for x in structure.entries if x.op_type == "Reshape"}
        outputs = {at: f"output{i}" for i, at in reversed(list(enumerate(structure.outputs)))}
        for at, (entry, own) in enumerate(entries):
            if entry.op_type in (NUMBER, SIZES, CONSTANT):
                self._names.append(self._literal(at, entry, own))
            elif entry.op_type in (INPUT, WEIGHT):
                self._names.append(self._tensor(at, entry, entry.fixed or own, at in constants))
            else:
                self._names.append(self._node(outputs.get(at, f"value{at}"), entry))
                if at not in outputs:
                    self._graph.value_info.append(_described(self._names[at], entry.dtype, own))
        for position, at in enumerate(structure.outputs):
            self._output(f"output{position}", self._names[at], *entries[at])
        self.model.opset_import.append(helper.make_opsetid("", OPSET))
        for domain in sorted({entry.domain for entry in structure.entries} - {""}):
            self.model.opset_import.append(helper.make_opsetid(domain, 1))

    def with_weights(self, arrays: Mapping[int, NDArray[Any]]) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        for tensor in model.graph.initializer:
            if tensor.name in self._weights:
                tensor.raw_data = arrays[self._weights[tensor.name]].tobytes()
        return model

    def _input(self, name: str, at: int, dtype: DataType, shape: Sequence[Any]) -> str:
        self.inputs[name] = at
        self._graph.input.append(_described(name, dtype, shape))
        return name

    def _tensor(self, at: int, entry: Entry, shape: Sequence[Any], is_constant: bool) -> str:
        name = f"{entry.op_type}{at}"
        if not is_constant:
            return self._input(name, at, entry.dtype, shape)
        self._weights[name] = at
        self._graph.initializer.add(name=name, data_type=_element_type(entry.dtype), dims=shape)
        return name

    def _literal(self, at: int, entry: Entry, own: tuple[Any, ...]) -> str:
        """An initializer, or an input if it varies between runs."""
        symbols = sum(isinstance(size, str) for size in own)
        if symbols == 1 and at in self._shapes:
            own, symbols = tuple(-1 if isinstance(size, str) else size for size in own), 0
        if (entry, own) not in self._literals:
            name = self._literals[entry, own] = f"{entry.op_type}{at}"
            if symbols:
                self._input(name, at, entry.dtype, () if entry.op_type == NUMBER else (len(own),))
            else:
                values = numpy_helper.from_array(literal_array(entry, own), name)
                self._graph.initializer.append(values)
        return self._literals[entry, own]

    def _node(self, name: str, entry: Entry) -> str:
        attributes = {
            key: _element_type(value) if isinstance(value, DataType) else value
            for key, value in entry.attributes
        }
        inputs = [self._names[at] for at in entry.inputs]
        # Of TopK's two results, only the positions are ever wanted.
        outputs = [f"{name}_values", name] if entry.op_type == "TopK" else [name]
        domain = entry.domain or None
        self._graph.node.append(
            helper.make_node(entry.op_type, inputs, outputs, name, domain=domain, **attributes)
        )
        return name

    def _output(self, name: str, source: str, entry: Entry, own: tuple[Any, ...]) -> None:
        if source != name:
            self._graph.node.append(helper.make_node("Identity", [source], [name], name))
        shape = () if entry.op_type == NUMBER else entry.fixed or own
        self._graph.output.append(_described(name, entry.dtype, shape))
