"""From a kernel on tiles to a loaded binary, for a device with a C-like compiler."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from phisdk.codegen.cache import cached_binary
from phisdk.codegen.lower import ScalarKernel, lower_tiles
from phisdk.codegen.lower.statements import Features
from phisdk.codegen.lower.storage import ALIGNMENT
from phisdk.codegen.passes import optimize
from phisdk.codegen.render.c import argument_fields, render_c
from phisdk.codegen.render.c_syntax import CSyntax
from phisdk.codegen.target import Target
from phisdk.core.runtime import Runtime
from phisdk.core.shapes import ceil_div
from phisdk.ir.statements import GRID_SIZES, Kernel
from phisdk.ir.tiles import Tile

Run = Callable[..., Any]
"""Queues a kernel, called as `run(items, arguments, *handles)`."""

LOADED_KERNELS = 4096
_ITEMS_PER_THREAD = 8
"""Enough for threads that finish early to take work from the others."""
_MOST_WORKSPACE = 256 << 20


class Geometry(NamedTuple):
    items: int
    scalars: dict[str, int]
    """The values of the arguments that describe the launch."""
    workspace_bytes: int


@dataclass(frozen=True)
class Compiled:
    run: Run
    fields: list[Tile]
    """The members of its argument struct, in order."""
    target: Target
    item_workspace: int
    """The bytes of device memory that each work item needs for its largest tiles."""
    needs_one_item: bool

    def geometry(self, grid: tuple[int, int, int], work: int) -> Geometry:
        """How a grid of programs, each of about `work` elements, is divided among work items."""
        target, programs = self.target, grid[0] * grid[1] * grid[2]
        batch = 1
        if target.is_serial:
            balanced = programs // (target.threads * _ITEMS_PER_THREAD)
            batch = max(batch, balanced, target.grain // max(work, 1))
        if self.item_workspace:
            most = min(target.threads // target.group_size, _MOST_WORKSPACE // self.item_workspace)
            batch = max(batch, ceil_div(programs, max(most, 1)))
        if self.needs_one_item:
            batch = programs
        items = ceil_div(programs, batch)
        scalars = {size.name: n for size, n in zip(GRID_SIZES, grid, strict=True)}
        scalars |= {"programs": programs, "batch": batch}
        return Geometry(
            items, scalars, self.item_workspace and items * self.item_workspace + ALIGNMENT
        )


def c_source(kernel: Kernel, target: Target, syntax: CSyntax) -> str:
    """The text that `CCompiler` compiles for a kernel."""
    return render_c(_scalar_kernel(kernel, target, syntax), syntax)


def _scalar_kernel(kernel: Kernel, target: Target, syntax: CSyntax) -> ScalarKernel:
    features = Features(
        bool(syntax.vector), bool(syntax.vector and syntax.shuffle), bool(syntax.prefetch)
    )
    return lower_tiles(optimize(kernel, target), target, features)


class CCompiler:
    """Compiles each kernel once for each device of a backend."""

    def __init__(
        self,
        backend: str,
        syntax: CSyntax,
        compile: Callable[[Any, str], bytes],
        load: Callable[[Any, bytes], Run],
        target: Callable[[Any], Target],
    ) -> None:
        self.backend, self.syntax = backend, syntax
        self._compile, self._load = compile, load
        self.target = cache(lambda runtime: target(runtime.device))
        self.compiled = lru_cache(LOADED_KERNELS)(self._compiled)
        # Different ops often come to the same text.
        self._loaded = lru_cache(LOADED_KERNELS)(self._build)

    def _compiled(self, runtime: Runtime, kernel: Kernel) -> Compiled:
        target = self.target(runtime)
        scalar = _scalar_kernel(kernel, target, self.syntax)
        run = self._loaded(runtime, render_c(scalar, self.syntax))
        workspace = scalar.storage.workspace_bytes
        return Compiled(run, argument_fields(scalar), target, workspace, scalar.needs_one_item)

    def _build(self, runtime: Runtime, source: str) -> Run:
        key = repr((self.backend, self.target(runtime).toolchain, source))
        build = partial(self._compile, runtime.device, source)
        return cached_binary(key, build, partial(self._load, runtime.device))
