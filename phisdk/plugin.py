"""Everything that a plugin needs. A plugin imports no other module of phisdk."""

from phisdk import ops
from phisdk.codegen.cache import cached_binary
from phisdk.codegen.loops import Fault, Loops, Lowered, Number, Operand, Store
from phisdk.codegen.lowering import LOWERED_OPS, lower
from phisdk.codegen.render.c_syntax import CSyntax
from phisdk.core import errors, shapes
from phisdk.core.device import ArrayDevice, Bytes, Device, HostDevice, MemoryStats, host_view
from phisdk.core.dtype import (
    ALL_DTYPES,
    COMPLEX,
    CUSTOM_DTYPES,
    FLOAT8,
    FLOATS,
    INTEGERS,
    REALS,
    XPU_DTYPES,
    DataType,
    Kind,
)
from phisdk.core.host import host_number
from phisdk.core.layout import BlockedFormat, DataLayout
from phisdk.core.locks import fork_safe_lock
from phisdk.core.meta import TensorMeta
from phisdk.core.place import Place
from phisdk.core.tensor import Tensor
from phisdk.dialects.c import CDialect, CTarget
from phisdk.dialects.triton import TritonDialect, TritonTarget
from phisdk.dispatch.backend import Backend
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.discovery import hookimpl
from phisdk.dispatch.kernel import ANY, Arg, Kernel, KernelKey, Launch
from phisdk.dispatch.samples import Data, Sample
from phisdk.graph.onnx.builder import OnnxNode
from phisdk.graph.onnx.device import OnnxDevice
from phisdk.graph.patterns import fused_op, plain_form_of
from phisdk.graph.program import Node, Program, Value
from phisdk.graph.regions import default_launch, kernel_of
from phisdk.graph.workspace import plan_workspace
from phisdk.ops import scalar
from phisdk.ops.scalar import Expr, Formula

__all__ = [
    "ALL_DTYPES",
    "ANY",
    "COMPLEX",
    "CUSTOM_DTYPES",
    "FLOAT8",
    "FLOATS",
    "INTEGERS",
    "LOWERED_OPS",
    "REALS",
    "XPU_DTYPES",
    "Arg",
    "ArrayDevice",
    "Backend",
    "BlockedFormat",
    "Bytes",
    "CDialect",
    "CSyntax",
    "CTarget",
    "Data",
    "DataLayout",
    "DataType",
    "Device",
    "Expr",
    "Fault",
    "Formula",
    "HostDevice",
    "Kernel",
    "KernelContext",
    "KernelKey",
    "Kind",
    "Launch",
    "Loops",
    "Lowered",
    "MemoryStats",
    "Node",
    "Number",
    "OnnxDevice",
    "OnnxNode",
    "Operand",
    "Place",
    "Program",
    "Sample",
    "Store",
    "Tensor",
    "TensorMeta",
    "TritonDialect",
    "TritonTarget",
    "Value",
    "cached_binary",
    "default_launch",
    "errors",
    "fork_safe_lock",
    "fused_op",
    "hookimpl",
    "host_number",
    "host_view",
    "kernel_of",
    "lower",
    "ops",
    "plain_form_of",
    "plan_workspace",
    "scalar",
    "shapes",
]  # fmt: skip
