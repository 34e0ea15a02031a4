"""phisdk: run unmodified PyTorch models on a new accelerator from one Python file."""

from phisdk import ops
from phisdk.core import errors
from phisdk.core.dtype import DataType
from phisdk.core.errors import FallbackWarning, PhiError
from phisdk.core.layout import DataLayout
from phisdk.core.observers import Event, Observer
from phisdk.core.place import Place
from phisdk.core.tensor import Tensor
from phisdk.core.variables import (
    LoDTensor,
    SelectedRows,
    enforce_same_shape_and_dtype,
    get_tensor,
    share_dims_and_lod,
)
from phisdk.dispatch.backend import Backend
from phisdk.dispatch.config import config, observe
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.discovery import backends, register_backend, unregister_backend
from phisdk.dispatch.explain import explain
from phisdk.dispatch.kernel import KernelKey
from phisdk.dispatch.places import empty_cache, get_device, memory_stats, synchronize
from phisdk.dispatch.prepare_data import prepare_data
from phisdk.dispatch.support import kernels
from phisdk.dispatch.trace import trace
from phisdk.ops import from_dlpack, from_numpy, tensor

__all__ = [
    "Backend", "DataLayout", "DataType", "Event", "FallbackWarning", "KernelContext", "KernelKey",
    "LoDTensor", "Observer", "PhiError", "Place", "SelectedRows", "Tensor", "backends", "config",
    "empty_cache", "enforce_same_shape_and_dtype", "errors", "explain", "from_dlpack", "from_numpy",
    "get_device", "get_tensor", "kernels", "memory_stats", "observe", "ops", "prepare_data",
    "register_backend", "share_dims_and_lod", "synchronize", "tensor", "trace",
    "unregister_backend",
]  # fmt: skip
