"""A Triton kernel on a device with a C compiler, by way of our IR."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import numpy as np

from phisdk.codegen.compiler import CCompiler
from phisdk.codegen.launch import FORMATS, padding
from phisdk.codegen.render.c_expressions import is_supported
from phisdk.core.dtype import DataType
from phisdk.core.errors import KernelError, NoKernelError
from phisdk.core.host import host_number
from phisdk.core.runtime import Runtime
from phisdk.dispatch.discovery import get_backend
from phisdk.ir.cost import work_of
from phisdk.ir.expansions import expand
from phisdk.ir.expr import walk
from phisdk.ir.statements import Buffer, Kernel, map_expressions, walk_statements
from phisdk.ir.tiles import sources
from phisdk.triton.ttir import translate

Grid = tuple[int, int, int]
Start = Callable[[Grid, Sequence[Any], Sequence[Any]], None]
"""Called with the grid, a handle for each buffer, and a value for each parameter: for a buffer,
its offset in elements."""


class TranslatedKernel:
    def __init__(self, ttir: str, fuses_multiply_add: bool) -> None:
        translation = translate(ttir, fuses_multiply_add=fuses_multiply_add)
        self.translation, self.parameters = translation, translation.parameters
        self.work = work_of(translation.kernel)
        self.for_device = cache(self._for_device)
        self.starter = cache(self._starter)

    @cached_property
    def written(self) -> list[bool]:
        """For each pointer among the parameters, whether the kernel may store through it."""
        statements = walk_statements(self.translation.kernel.body)
        bases = [x.args[0] for s in statements for x in s.expressions if x.kind == "store"]
        names = {node.value for node in walk(bases) if node.kind == "buffer"}
        is_unknown = any(base.kind != "buffer" and sources(base) for base in bases)
        return [is_unknown or x.name in names for x in self.parameters if isinstance(x, Buffer)]

    def _for_device(self, runtime: Runtime, may_alias: bool) -> Kernel:
        backend, kernel = get_backend(runtime.place), self.translation.kernel
        roots = [root for x in walk_statements(kernel.body) for root in x.expressions]
        uses_doubles = any(node.dtype is DataType.float64 for node in walk(roots))
        if uses_doubles and DataType.float64 not in backend.stores(runtime):
            raise NoKernelError(f"{kernel.name} uses float64, which {runtime.place} lacks")
        supported = partial(is_supported, syntax=backend.kernel_compiler.syntax)
        body = map_expressions(kernel.body, partial(expand, supported=supported))
        return replace(kernel, body=body, may_alias=may_alias)

    def _starter(self, runtime: Runtime, may_alias: bool) -> Start:
        compiler: CCompiler = get_backend(runtime.place).kernel_compiler
        compiled = compiler.compiled(runtime, self.for_device(runtime, may_alias))
        fields = compiled.fields
        formats = "".join(FORMATS[field.dtype] for field in fields)
        pack = struct.Struct(f"={formats}{padding(fields)}x").pack
        late = runtime.late_errors if self.translation.assertions else None
        fixed = {"errors": 0}
        for name, message in self.translation.assertions.items():
            fixed[name] = runtime.late_errors.code(KernelError, message)

        @lru_cache(maxsize=64)
        def launch_for(grid: Grid) -> tuple[int, list[int], int]:
            items, scalars, workspace = compiled.geometry(grid, self.work)
            return items, [(scalars | fixed).get(name, 0) for name in described], workspace

        names = [parameter.name for parameter in self.parameters]
        described = [field.name for field in fields if field.name not in names]
        order = [[*names, *described].index(field.name) for field in fields]
        narrow = any(field.dtype.compute is not field.dtype for field in fields)

        def start(grid: Grid, handles: Sequence[Any], values: Sequence[Any]) -> None:
            items, scalars, workspace_bytes = launch_for(grid)
            values = [*values, *scalars]
            ordered = [values[at] for at in order]
            try:
                arguments = b"" if narrow else pack(*ordered)
            except (OverflowError, struct.error):
                arguments = b""
            arguments = arguments or pack(*map(_packable, ordered, (x.dtype for x in fields)))
            extra = [late.handle] if late else []
            if workspace_bytes or not (handles or extra):
                workspace = runtime.allocate(workspace_bytes)
                extra.append(workspace.handle)
            compiled.run(items, arguments, *handles, *extra)
            if late:
                late.armed = True

        return start


def _packable(value: Any, dtype: DataType) -> Any:
    """An unsigned integer as the signed one with its bits, and a narrow float as its bits."""
    if dtype.is_integer:
        half = 1 << 8 * dtype.itemsize - 1
        return (int(value) + half) % (2 * half) - half
    number = np.asarray(host_number(value, dtype))
    return (number if dtype.compute is dtype else number.view(np.uint16)).item()


translated = lru_cache(maxsize=4096)(TranslatedKernel)
"""Launches that differ only in hints for a GPU have the same TTIR."""
