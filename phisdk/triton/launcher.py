"""A launch of a user's Triton kernel, on whichever device holds its tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from phisdk.codegen.compiler import CCompiler
from phisdk.core.errors import InvalidArgumentError, NoKernelError, PreconditionError
from phisdk.core.observers import OBSERVERS, Event, report
from phisdk.core.runtime import HOST, Runtime
from phisdk.core.storage import Storage
from phisdk.core.transfer import copy_bytes
from phisdk.dispatch.discovery import get_backend, host_runtime
from phisdk.dispatch.fallback import fall_back
from phisdk.ir.statements import Buffer
from phisdk.triton.arguments import Pointer, Tensors, flat_kinds, flattened, with_addresses
from phisdk.triton.routing import routed
from phisdk.triton.translated import Grid, TranslatedKernel, translated
from phisdk_kernels import INTERPRETER, Machine, load_source

_NO_COMPILER = "the device has no compiler for Triton kernels"


_host_runtime = cache(host_runtime)


@cache
def _host_origin(runtime: Runtime) -> tuple[Any, int]:
    """A handle from which any address of the host can be reached, and its own address."""
    memory = np.empty(1, np.int64).view(np.uint8)
    return runtime.device.borrow(memory), memory.ctypes.data


class Launcher:
    """What Triton calls to start one compiled kernel."""

    def __init__(self, source: Any, metadata: Any, tensors: Tensors) -> None:
        self.source, self.metadata, self.tensors = source, metadata, tensors
        self.name: str = metadata.name
        self.kinds = tuple(source.signature.values())
        self.ttir = ""
        self._native = cache(partial(load_source, source=source, metadata=metadata))

    @cached_property
    def kernel(self) -> TranslatedKernel:
        return translated(self.ttir, self.metadata.enable_fp_fusion)

    @cached_property
    def _pointer_positions(self) -> list[int]:
        return [at for at, kind in enumerate(flat_kinds(self.kinds)) if kind.startswith("*")]

    def __call__(self, x: int, y: int, z: int, stream: int, ttir: str, *rest: Any) -> None:
        _, described, enter_hook, exit_hook, *arguments = rest
        if min(x, y, z) < 0 or max(x, y, z) >= 2**31:
            raise InvalidArgumentError(f"{self.name}: no grid has the sizes {(x, y, z)}")
        self.ttir = ttir
        if enter_hook:
            enter_hook(described)
        if x and y and z:
            self._launch((x, y, z), arguments)
        if exit_hook:
            exit_hook(described)

    def _launch(self, grid: Grid, arguments: Sequence[Any]) -> None:
        values = list(flattened(self.kinds, arguments))
        pointers = [self.tensors.pointer(values[at]) for at in self._pointer_positions]
        runtimes = {pointer.storage.runtime if pointer.storage else None for pointer in pointers}
        if len(runtimes) > 1:
            places = sorted(str(runtime.place) if runtime else "the CPU" for runtime in runtimes)
            raise InvalidArgumentError(f"{self.name} was given tensors on {' and '.join(places)}")
        runtime = runtimes.pop() if runtimes else None
        if runtime is None:
            return self._on_host(grid, arguments, values, pointers)
        runtime.check()
        compiler = get_backend(runtime.place).kernel_compiler
        work: Callable[[], None]
        if compiler is None:
            work = partial(self._through_host, grid, arguments, values, pointers)
            return fall_back(self.name, runtime.place, _NO_COMPILER, work)
        if isinstance(compiler, CCompiler):
            work = partial(self._translated, runtime, grid, values, pointers)
        else:
            work = partial(self._on_its_own_backend, runtime, grid, arguments)
        if OBSERVERS.get():
            return report(Event("launch", self.name, runtime.place, self.name), work)
        return work()

    def _translated(
        self, runtime: Runtime, grid: Grid, values: list[Any], pointers: Sequence[Pointer]
    ) -> None:
        kernel, handles, may_alias = self.kernel, [], False
        for at, pointer, is_written in zip(
            self._pointer_positions, pointers, kernel.written, strict=True
        ):
            if storage := pointer.storage:
                self._refuse_addresses()
                handle, start = storage.handle, 0
                if is_written:
                    storage.touch()
            else:
                handle, start = _host_origin(runtime)
            if handle is None:
                raise PreconditionError(f"{self.name}: a tensor is uninitialised")
            if is_written and not may_alias:
                may_alias = any(pointer.may_overlap(x) for x in pointers if x is not pointer)
            parameter = kernel.parameters[at]
            assert isinstance(parameter, Buffer)
            values[at] = (pointer.offset - start) // parameter.dtype.itemsize
            handles.append(handle)
        kernel.starter(runtime, may_alias)(grid, handles, values)

    def _refuse_addresses(self) -> None:
        if line := self.kernel.translation.reads_addresses:
            raise NoKernelError(
                f"{line}: an integer cannot become a pointer here, since `data_ptr()` of a phi "
                "tensor is not its address; pass the tensors themselves, in a tuple if need be"
            )

    def _on_host(
        self, grid: Grid, arguments: Sequence[Any], values: list[Any], pointers: Sequence[Pointer]
    ) -> None:
        if runtime := _host_runtime():
            self._translated(runtime, grid, values, pointers)
            if self.kernel.translation.assertions:
                runtime.synchronize()
        else:
            addresses = iter(pointer.offset for pointer in pointers)
            self._natively(INTERPRETER, grid, arguments, lambda _: next(addresses))

    def _through_host(
        self, grid: Grid, arguments: Sequence[Any], values: list[Any], pointers: Sequence[Pointer]
    ) -> None:
        """A kernel can reach all of a tensor's storage, so all of it makes the trip."""
        self._refuse_addresses()
        storages = [pointer.storage for pointer in pointers if pointer.storage]
        copies = {storage: _downloaded(storage) for storage in storages}
        moved = []
        for pointer, storage in zip(pointers, storages, strict=True):
            start = copies[storage].handle.ctypes.data
            moved.append(Pointer(None, start + pointer.offset, (start, start + storage.nbytes)))
        self._on_host(grid, arguments, values, moved)
        pairs = zip(storages, self.kernel.written, strict=True)
        for storage in {storage for storage, is_written in pairs if is_written}:
            storage.touch()
            copy_bytes(storage, 0, copies[storage], 0, storage.nbytes)

    def _on_its_own_backend(self, runtime: Runtime, grid: Grid, arguments: Sequence[Any]) -> None:
        compiler = get_backend(runtime.place).kernel_compiler
        if "tt.int_to_ptr" in self.ttir:
            self._refuse_addresses()

        def address(tensor: Any) -> int:
            storage, offset, _ = self.tensors.pointer(tensor)
            assert storage
            storage.touch()
            return compiler.address(runtime, storage.handle) + offset

        self._natively(compiler.machine(runtime), grid, arguments, address)

    def _natively(
        self, machine: Machine, grid: Grid, arguments: Sequence[Any], address: Callable[[Any], int]
    ) -> None:
        with routed(False):
            self._native(machine)(grid, *with_addresses(self.kinds, tuple(arguments), address))


def _downloaded(storage: Storage) -> Storage:
    copy = HOST.allocate(storage.nbytes)
    copy_bytes(copy, 0, storage, 0, storage.nbytes)
    return copy
