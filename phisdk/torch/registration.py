"""Telling PyTorch about the phi device, once, when a place is first asked for."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from phisdk.core.errors import UnavailableError
from phisdk.core.locks import fork_safe_lock
from phisdk.core.place import Place
from phisdk.dispatch.discovery import get_runtime
from phisdk.torch import (
    _private,
    accelerator,
    autocast,
    backward,
    constructors,
    current,
    default_compiler,
    distributed,
    generators,
    guard,
    integrations,
    memory,
    module,
    profiler,
    recurrent,
    sparse,
    storage_methods,
    streams,
)
from phisdk.torch._private import (
    AUTOCAST_KEY,
    AUTOGRAD_KEY,
    DEVICE_KEY,
    IMPLICIT,
    INDEXING_KEY,
    PINNING_KEY,
    SPARSE_KEY,
    Overload,
)
from phisdk.torch.aten import DECOMPOSITIONS, KEEP_WHOLE, LOWERINGS
from phisdk.torch.devices import PLACES, RUNTIMES, TYPE, add_place, device_of
from phisdk.torch.distributed import batch_norm
from phisdk.torch.errors import entry_point
from phisdk.torch.fallback import NO_LOWERING, READ_HOST_MEMORY, run_fallback
from phisdk.torch.routes import CONVOLUTIONS, InPlace, Out, Route, keep_whole
from phisdk.torch.schemas import other_forms, signature

_LOCK = fork_safe_lock()
_LIBRARIES: list[Any] = []
"""A library's kernels stay registered for as long as it lives."""


def open_device(place: Place) -> torch.device:
    runtime = get_runtime(place)
    with _LOCK:
        if not _LIBRARIES:
            _register()
        if place not in PLACES:
            add_place(runtime)
            generators.add_default(place)
        RUNTIMES[PLACES.index(place)] = runtime  # A backend may have been registered anew.
    return device_of(place)


def _register() -> None:
    if holder := _private.slot_holder():
        raise UnavailableError(
            f"PyTorch has one slot for an outside device, and {holder!r} holds it in this process. "
            "Use phisdk in a process that does not load that package "
            "(TORCH_DEVICE_BACKEND_AUTOLOAD=0 stops it from loading by itself)"
        )
    aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    engine = backward.Engine()
    # The first pass starts a thread for each kind of device, after which no forked child can train.
    engine.run_nothing()
    _private.replace_engine(engine)
    _private.register_device_type(TYPE, module, _HOOKS, _GUARD)
    generators.install()
    streams.install()
    storage_methods.install()
    constructors.install()
    accelerator.install()
    default_compiler.install()
    profiler.install()
    distributed.install()
    integrations.install()
    _register_ops(aten)
    everything.fallback(entry_point(_unlisted), DEVICE_KEY)
    for key in (AUTOCAST_KEY, PINNING_KEY, INDEXING_KEY):
        everything.fallback(torch.library.fallthrough_kernel, key)
    _LIBRARIES.extend([aten, everything])


_HOOKS, _GUARD = guard.Hooks(), guard.Guard()


def _unlisted(op: Overload, *args: Any, **kwargs: Any) -> Any:
    return run_fallback(op, NO_LOWERING, args, kwargs)


def _on_cpu_only() -> dict[Overload, Any]:
    """Composite kernels that read a tensor's address as host memory, whatever its device."""
    ops = (op for name in READ_HOST_MEMORY.split() for op in _private.overloads(name))
    return {op: partial(_unlisted, op) for op in ops}


def _register_ops(library: Any) -> None:
    def add(key: str, kernels: Mapping[Overload, Any], with_keyset: bool = False) -> None:
        for op, kernel in kernels.items():
            _private.register(library, op, kernel, key, with_keyset)

    def entered(kernels: Mapping[Overload, Any]) -> dict[Overload, Any]:
        return {op: entry_point(kernel) for op, kernel in kernels.items()}

    routes = _routes()
    differentiable, on_cpu = (
        entered(recurrent.KERNELS | memory.WITHOUT_AUTOGRAD),
        entered(_on_cpu_only()),
    )
    add(DEVICE_KEY, {op: _private.metadata_kernel(op) for op in memory.METADATA_ONLY})
    add(DEVICE_KEY, entered(memory.KERNELS | batch_norm.KERNELS) | differentiable | on_cpu)
    add(DEVICE_KEY, {op: route.kernel() for op, route in routes.items()})
    add(SPARSE_KEY, entered(sparse.kernels()))
    add(AUTOGRAD_KEY, differentiable)
    add(AUTOGRAD_KEY, {op: run for op, run in on_cpu.items() if _private.has_kernel(op, IMPLICIT)})
    add(AUTOGRAD_KEY, {op: keep_whole(routes[op]) for op in KEEP_WHOLE & routes.keys()}, True)
    add(AUTOCAST_KEY, entered(autocast.KERNELS))
    add(PINNING_KEY, entered(accelerator.PINNING_KERNELS))
    add(INDEXING_KEY, entered(current.KERNELS))
    add("CPU", entered(accelerator.CPU_KERNELS))


def _routes() -> dict[Overload, Route]:
    implicit = _private.registered_for(IMPLICIT) - _private.registered_for("CPU")
    written_here = {*memory.KERNELS, *memory.METADATA_ONLY, *recurrent.KERNELS}

    def reaches_device(op: Overload) -> bool:
        # A kernel for an implicitly composite op would cut it off from autograd.
        reachable = op in KEEP_WHOLE or op.name() not in implicit
        return reachable and not signature(op).is_view and op not in written_here

    listed = filter(reaches_device, LOWERINGS | DECOMPOSITIONS)
    routes = {op: Route(op, LOWERINGS.get(op), DECOMPOSITIONS.get(op)) for op in listed}
    for op, functional in list(routes.items()):
        for kind, other in other_forms(op):
            if other not in LOWERINGS and reaches_device(other):
                routes[other] = (Out if kind == "out" else InPlace)(other, functional)
    # Left to PyTorch, these would first allocate outputs that the fallback has to read back.
    structured = _private.registered_for(_private.STRUCTURED) & _private.registered_for("CPU")
    for op in filter(reaches_device, map(_private.overload_named, structured)):
        routes.setdefault(op, Route(op))
    for name in CONVOLUTIONS:
        for op in filter(reaches_device, _private.overloads(name)):
            routes.setdefault(op, Route(op))
    return routes
