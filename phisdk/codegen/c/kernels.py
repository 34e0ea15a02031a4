"""Registers a dialect's kernels, and compiles each once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from functools import cache, lru_cache, partial
from typing import Any

from phisdk.codegen.c.dialect import CDialect, Run
from phisdk.codegen.c.expressions import is_supported
from phisdk.codegen.c.launch import bind
from phisdk.codegen.c.matmul import is_worth_tiling, plan_product, print_product
from phisdk.codegen.c.printer import print_loops
from phisdk.codegen.c.schedule import Schedule, schedule, signature_of
from phisdk.codegen.c.source import Source
from phisdk.codegen.cache import DiskCache
from phisdk.codegen.lowering import LOWERED_OPS, lower, lower_matmul
from phisdk.core.device import ArrayDevice
from phisdk.core.dtype import REALS, DataType
from phisdk.core.errors import PluginError
from phisdk.core.layout import DataLayout
from phisdk.core.runtime import Runtime
from phisdk.dispatch.backend import Backend
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.kernel import Launch

LOADED_KERNELS = 4096


def register(dialect: CDialect, backend: Backend) -> None:
    if issubclass(backend.device, ArrayDevice):
        raise PluginError("a CDialect passes handles to its kernels, so it needs a plain Device")
    generator = _Generator(dialect, backend)
    options: dict[str, Any] = {"dtypes": REALS, "name": "generated", "supports": generator.fits}
    backend.formulas(**options)(generator.build_loops)
    options |= {"layout": DataLayout.ANY, "builds": True}
    for name in LOWERED_OPS:
        backend.kernel(name, **options)(generator.build_loops)
    backend.kernel("matmul", **options)(generator.build_matmul)
    # After a tiled product, one more launch costs next to nothing.
    options["supports"] = generator.fits_untiled
    backend.kernel("fused_matmul", **options)(generator.build_loops)


class _Generator:
    def __init__(self, dialect: CDialect, backend: Backend) -> None:
        self.dialect, self.backend = dialect, backend
        self._target = cache(lambda runtime: dialect.target(runtime.device))
        self._program = lru_cache(LOADED_KERNELS)(self._compile)
        # Selection asks whether a call fits just before it is built.
        self._schedule = lru_cache(16)(self._plan)

    def fits(self, ctx: KernelContext) -> bool:
        """Whether the device has the call's arithmetic, and room for its arguments."""
        plan = self._schedule(ctx)
        has_doubles = DataType.float64 in self.backend.stores(ctx.runtime)
        dtypes = {node.dtype for node in plan.loops.nodes}
        return (
            dtypes <= set(REALS)
            and (has_doubles or DataType.float64 not in dtypes)
            and signature_of(plan.loops, plan.form).nbytes
            <= self._target(ctx.runtime).argument_bytes
        )

    def fits_untiled(self, ctx: KernelContext) -> bool:
        return not is_worth_tiling(ctx) and self.fits(ctx)

    def build_loops(self, ctx: KernelContext) -> Launch:
        plan = self._schedule(ctx)
        run = self._program(ctx.runtime, print_loops, plan.loops, plan.form)
        passes = [plan.values | {"stage": stage} for stage in range(plan.passes)]
        signature = signature_of(plan.loops, plan.form)
        return bind(ctx, run, signature, plan.items, passes, plan.scratch_bytes)

    def build_matmul(self, ctx: KernelContext) -> Launch:
        if not is_worth_tiling(ctx):
            return self.build_loops(ctx)
        product, items, values = plan_product(ctx, self.dialect.syntax, self._target(ctx.runtime))
        run = self._program(ctx.runtime, print_product, product)
        return bind(ctx, run, product.signature, items, [values])

    def _plan(self, ctx: KernelContext) -> Schedule:
        supported = partial(is_supported, syntax=self.dialect.syntax)
        is_product = ctx.op.name in ("matmul", "fused_matmul")
        lowered = (lower_matmul if is_product else lower)(ctx, supported)
        return schedule(lowered, self._target(ctx.runtime), ctx.has_out)

    def _compile(self, runtime: Runtime, printer: Callable[..., Source], *what: Hashable) -> Run:
        dialect, device, disk = self.dialect, runtime.device, DiskCache()
        source = printer(dialect.syntax, *what).text()
        key = repr((self.backend.name, self._target(runtime).toolchain, source))
        if (binary := disk.get(key)) is not None:
            # A driver refuses a binary that it has outgrown.
            with contextlib.suppress(Exception):
                return dialect.load(device, binary)
        binary = dialect.compile(device, source)
        run = dialect.load(device, binary)
        disk.put(key, binary)
        return run
