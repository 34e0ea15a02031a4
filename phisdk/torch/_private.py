"""Every private PyTorch API that the eager device uses."""

from __future__ import annotations

import ctypes
import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch._subclasses import FakeTensorMode
from torch.utils import backend_registration

_F = TypeVar("_F", bound=Callable[..., Any])
_C = torch._C
_Key = _C.DispatchKey

Overload = Any
DEVICE_KEY, AUTOGRAD_KEY, AUTOCAST_KEY = "PrivateUse1", "AutogradPrivateUse1", "AutocastPrivateUse1"
SPARSE_KEY = "SparsePrivateUse1"
IMPLICIT, EXPLICIT = "CompositeImplicitAutograd", "CompositeExplicitAutograd"
PINNING_KEY, INDEXING_KEY = "TESTING_ONLY_GenericMode", "TESTING_ONLY_GenericWrapper"
"""Each is off unless a thread turns it on, and used by nothing in a released PyTorch."""
STRUCTURED = "CompositeExplicitAutogradNonFunctional"
_PINNING, _INDEXING = map(_C._dispatch_key_parse, (PINNING_KEY, INDEXING_KEY))

from_capsule = _C._from_dlpack
StorageBase = _C.StorageBase
Engine = _C._ImperativeEngine
DefaultCompiler = torch._TorchCompileInductorWrapper
DeviceGuard, DeviceHooks = _C._acc.DeviceGuard, _C._acc.PrivateUse1Hooks
DEVICE_TYPE = _C._autograd.DeviceType.PrivateUse1
takes_numbers = _C._should_allow_numbers_as_tensors
set_conj, set_neg = _C._set_conj, _C._set_neg
may_fuse_attention = _C._get_overrideable_sdp_enabled
fused_attention = torch.ops.aten._scaled_dot_product_fused_attention_overrideable
any_requires_grad = _C._any_requires_grad
without_torch_function = _C.DisableTorchFunction
profiler_range = _C._profiler._RecordFunctionFast
PROFILER_START, PROFILER_PARSE = "_start_trace", "_parse_kineto_results"
"""Methods of `torch.autograd.profiler.profile`."""
DYNAMO_CALLS, DYNAMO_TENSORS = "torch._dynamo.variables.torch", "torch._dynamo.variables.tensor"
"""Where Dynamo calls PyTorch's functions for the program that it traces, and reads its tensors."""
RAW_STORAGE_METHODS = {"_write_file": False, "_set_from_file": True, "_byteswap": True}
"""Methods that follow a storage's address, and whether each writes there."""


def slot_holder() -> str | None:
    """The name of the device type that holds PyTorch's one slot for outside devices."""
    name = _C._get_privateuse1_backend_name()
    return name if name != "privateuseone" or hasattr(torch, name) else None


def register_device_type(name: str, module: Any, hooks: Any, guard: Any) -> None:
    backend_registration._setup_privateuseone_for_python_backend(name, module, hooks, guard)


def replace_engine(engine: Any) -> None:
    torch.autograd.Variable._execution_engine = engine


def replace_accelerator_calls(**calls: Callable[..., Any]) -> None:
    """Answer the C++ functions behind `torch.accelerator`, named without their prefix."""
    for name, call in calls.items():
        setattr(_C, f"_accelerator_{name}", _hidden_call(call))


def hide_from_data_parallel(device_type: str) -> None:
    """`nn.DataParallel` can scatter only to CUDA. Finding no device, it runs its module as is."""
    module: Any = importlib.import_module("torch.nn.parallel.data_parallel")
    find = module._get_available_device_type
    module._get_available_device_type = lambda: None if find() == device_type else find()


def _hidden_call(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled code calls these itself, so Dynamo would recurse if it compiled them too."""
    return hidden_from_dynamo(lambda *args: function(*args))


def schema(op: Overload) -> Any:
    return op._schema


def overloads(name: str) -> list[Overload]:
    """The overloads of `aten.<name>` that go through the dispatcher."""
    packet = getattr(torch.ops.aten, name, None)
    found = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return [op for op in found if _C._dispatch_has_kernel(op.name())]


def overload_named(name: str) -> Overload:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def registered_for(key: str) -> set[str]:
    """The names, such as "aten::add.out", of the ops that have a kernel for `key`."""
    return set(_C._dispatch_get_registrations_for_dispatch_key(key))


def has_kernel(op: Overload, key: str) -> bool:
    return _C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def kernel_for(op: Overload, key: str) -> Callable[..., Any]:
    """One of PyTorch's own kernels of `op`."""
    return partial(op._op_dk, getattr(_Key, key))


def metadata_kernel(op: Overload) -> Callable[..., Any]:
    """The CPU kernel of an op that touches no data, which therefore suits any device."""
    return partial(op._handle.redispatch_boxed, _C.DispatchKeySet(_Key.CPU))


def sparse_cpu_kernel(op: Overload) -> Callable[..., Any]:
    return partial(op._handle.redispatch_boxed, _C.DispatchKeySet(_Key.SparseCPU))


def ops_taking_a_device() -> set[str]:
    """Their names, such as "zeros"."""
    return {
        found.name.removeprefix("aten::")
        for found in _C._jit_get_all_schemas()
        if found.name.startswith("aten::") and any(a.name == "device" for a in found.arguments)
    }


def stand_in_for_builtin(wrapper: Any, builtin: Any) -> None:
    """TorchScript and `with torch.device(...)` know PyTorch's functions by their identity."""
    importlib.import_module("torch.utils._device")._device_constructors()  # It caches them.
    if name := torch.jit._builtins._find_builtin(builtin):
        torch.jit._builtins._register_builtin(wrapper, name)


def trace_as_cuda(device_type: str, tensors: Any) -> None:
    """Make `is_cuda` true of this device type while Dynamo traces. It is given `DYNAMO_TENSORS`."""
    read = tensors.TensorVariable.method_attr_is_cuda

    def is_cuda(self: Any, translator: Any) -> Any:
        if self.device is not None and self.device.type == device_type:
            return tensors.ConstantVariable.create(True)
        return read(self, translator)

    tensors.TensorVariable.method_attr_is_cuda = is_cuda


def register(library: Any, op: Overload, kernel: Any, key: str, with_keyset: bool = False) -> None:
    """`Library.impl`, without the bookkeeping that would triple the time to register."""
    library.m.impl(op.name().partition("::")[2], key, kernel, with_keyset)


def plain_autograd_keys() -> Iterator[int]:
    """The key sets of calls on ordinary tensors, with no mode, subclass or lazy flag."""
    keys = _C.DispatchKeySet(_Key.PrivateUse1).add(_Key.AutogradPrivateUse1)
    for variant in (keys, keys.add(_Key.ADInplaceOrView)):
        yield variant.raw_repr()


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def without_autocast() -> Any:
    return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_Key.AutocastPrivateUse1))


@contextmanager
def without_autograd_fallback() -> Iterator[None]:
    """The fallback marks results as requiring a gradient, only to warn in backward."""
    previous = _C._get_autograd_fallback_mode()
    _C._set_autograd_fallback_mode("nothing")
    try:
        yield
    finally:
        _C._set_autograd_fallback_mode(previous)


def pinning_key(on: bool) -> Any:
    guard = _C._IncludeDispatchKeyGuard(_PINNING)
    return guard if on else _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_PINNING))


include_indexing_key = partial(_C._dispatch_tls_set_dispatch_key_included, _INDEXING)
without_indexing_key = partial(_C._ExcludeDispatchKeyGuard, _C.DispatchKeySet(_INDEXING))


def after_inference_mode(call: Callable[[], None]) -> None:
    """Call this whenever a thread leaves inference mode, even one that is in it already."""
    leave = _C._InferenceMode.__exit__

    def leave_and_call(*args: Any) -> None:
        leave(*args)
        call()

    _C._InferenceMode.__exit__ = leave_and_call


def forget_fake_results() -> None:
    """Tracing remembers each op's result by its arguments, the device it landed on included."""
    FakeTensorMode.cache_clear()


def runs_on_cpu(op: Overload) -> bool:
    return _C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU")


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


def identity(value: Any) -> int:
    """The address of the C++ object behind a storage or a generator."""
    return value._cdata


def set_storage_size(storage: torch.UntypedStorage, nbytes: int) -> None:
    """PyTorch resizes only a storage that has a C++ allocator, and then through that allocator."""
    ctypes.c_int64.from_address(identity(storage) + _storage_size_offset()).value = nbytes


@cache
def _storage_size_offset() -> int:
    """Found in a storage of a known size. It comes after the reference counts and the address."""
    size = 0x5EED_5EED_5EED
    storage = _C._construct_storage_from_data_pointer(0, torch.device("cpu"), size)
    words = (ctypes.c_int64 * 10).from_address(identity(storage))
    return 8 * list(words).index(size)


def hidden_from_dynamo(function: _F) -> _F:
    """Keep torch.compile from tracing into `function`, or anything it calls, at a graph break."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def break_graphs_at(generator_type: type) -> None:
    """Make Dynamo treat a subclass of `torch.Generator` as it treats that class.

    It would take the subclass for an opaque object, which fails where a graph should break.
    """
    opaque_types = getattr(getattr(torch._library, "opaque_object", None), "_OPAQUE_TYPES", {})
    opaque_types[generator_type] = None
    for member in vars(generator_type).values():
        if isinstance(member, FunctionType):
            hidden_from_dynamo(member)


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether a tensor is dense, and no subclass or transform stands between it and its device."""
    keys = _C._dispatch_keys(tensor)
    special = (_Key.Python, _Key.Functionalize, _Key.FuncTorchGradWrapper, _Key.FuncTorchBatched)
    return keys.has(_Key.Dense) and not any(map(keys.has, special))


def set_cpu_backend(group: Any, gloo: Any) -> None:
    """A process group keeps its name, and picks the device for objects, through a backend."""
    kind = torch.distributed.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    group._register_backend(torch.device("cpu"), kind, gloo)
