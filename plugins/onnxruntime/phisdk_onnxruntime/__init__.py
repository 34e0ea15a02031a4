"""The `onnxruntime` backend: each installed execution provider of ONNX Runtime is a device."""

from __future__ import annotations

import importlib
import json
import os
import platform
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from phisdk.plugin import Backend, OnnxDevice, OnnxNode, hookimpl

CPU = "CPUExecutionProvider"
REMOTE = {"AzureExecutionProvider"}
HEAVY = {"Conv", "ConvTranspose", "Gemm", "MatMul"}


def ort() -> Any:
    """Imported on first use, so that listing the plugins stays quick."""
    return importlib.import_module("onnxruntime")


def providers() -> list[str]:
    """In ONNX Runtime's order of preference, so accelerators come before the CPU."""
    return [name for name in ort().get_available_providers() if name not in REMOTE]


def kernel_types() -> dict[str, set[str]]:
    """The types that each op has a CPU kernel for, on which every provider falls back."""
    types: defaultdict[str, set[str]] = defaultdict(set)
    for kernel in ort().capi.onnxruntime_pybind11_state.get_all_opkernel_def():
        first, last = kernel.version_range
        if kernel.provider == CPU and not kernel.domain and first <= OnnxDevice.opset <= last:
            known = kernel.type_constraints
            types[kernel.op_name].update(known.get("T") or known.get("T1") or known.get("V") or ())
    return types


def is_exact(node: OnnxNode) -> bool:
    """ONNX Runtime loses a NaN in the first case, a zero's sign in the next, and then digits."""
    if node.op_type == "LogSoftmax":
        return node.dtype.name != "float64"
    if node.op_type == "Where" and node.dtype.is_float:
        chosen = node.inputs[1]
        return chosen.op_type == "number" and str(chosen.content) != "-0.0"
    return node.dtype.is_float or node.op_type not in ("ReduceSum", "ReduceProd")


class Provider(OnnxDevice):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.provider, self.types = providers()[index], kernel_types()
        self.allowed = set(os.environ.get("PHISDK_ONNXRUNTIME_OPS", "").replace(",", " ").split())
        if unknown := sorted(self.allowed - self.types.keys()):
            raise ValueError(f"PHISDK_ONNXRUNTIME_OPS names {unknown[0]}, which is no ONNX op")
        self.options = json.loads(os.environ.get("PHISDK_ONNXRUNTIME_OPTIONS") or "{}")
        self.fixed_shapes = self.provider == "QNNExecutionProvider"
        if self.provider == CPU:
            # An optimized model is laid out for the vector width of the machine that made it.
            vectors = np.show_config("dicts")["SIMD Extensions"]
            self.cache_key = f"{ort().__version__} {platform.machine()} {vectors}"

    @classmethod
    def count(cls) -> int:
        return len(providers())

    @classmethod
    def describe(cls, index: int) -> str:
        return providers()[index]

    def supports(self, node: OnnxNode) -> bool:
        dtype = node.inputs[node.op_type == "Where"].dtype
        name = {"float32": "float", "float64": "double"}.get(dtype.name, dtype.name)
        has_kernel = f"tensor({name})" in self.types[node.op_type]
        allowed = not self.allowed or node.op_type in self.allowed
        return has_kernel and allowed and is_exact(node)

    def compile(self, model: Any) -> Any:
        """Only the CPU provider's work can be saved as a model."""
        if self.provider != CPU:
            return self.session(model.SerializeToString(), model)
        with tempfile.TemporaryDirectory() as folder:
            optimized = Path(folder, "optimized.onnx")
            self.session(model.SerializeToString(), model, optimized_model_filepath=str(optimized))
            return optimized.read_bytes()

    def load(self, engine: Any, model: Any) -> Any:
        if isinstance(engine, bytes):
            as_it_is = ort().GraphOptimizationLevel.ORT_DISABLE_ALL
            engine = self.session(engine, model, graph_optimization_level=as_it_is)
        values = (*model.graph.input, *model.graph.output)
        types = {value.name: value.type.tensor_type.elem_type for value in values}

        def run(inputs: Any, outputs: Any) -> None:
            binding = engine.io_binding()
            for bind, arrays in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
                for name, array in arrays.items():
                    bind(name, "cpu", 0, types[name], array.shape, array.ctypes.data)
            engine.run_with_iobinding(binding)

        return run

    def session(self, serialized: bytes, model: Any, **settings: Any) -> Any:
        options = ort().SessionOptions()
        options.log_severity_level = 3
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Each session would have its own threads and arena, and most hold one light op.
        if not any(node.op_type in HEAVY for node in model.graph.node):
            options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
        for name, value in settings.items():
            setattr(options, name, value)
        # That fusion would undo the form of Where that `is_exact` asks for.
        session = ort().InferenceSession(
            serialized,
            options,
            [self.provider],
            [self.options],
            disabled_optimizers={"NotWhereFusion"},
        )
        if self.provider not in session.get_providers():
            raise RuntimeError(f"ONNX Runtime could not start {self.provider}")
        return session


backend = Backend("onnxruntime", Provider, api=1)
backend.generate(Provider)


@hookimpl
def phisdk_backends() -> list[Backend]:
    return [backend]
