"""The kernels of a backend with a `CDialect`."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import TYPE_CHECKING

from phisdk.codegen.compiler import CCompiler
from phisdk.codegen.emit import generate
from phisdk.codegen.launch import bind
from phisdk.codegen.lowering import can_lower, lower
from phisdk.codegen.render.c_expressions import is_supported
from phisdk.codegen.schedule.tiny import argument_bytes
from phisdk.core.dtype import REALS, DataType
from phisdk.dialects.generated import register_generated
from phisdk.dispatch.backend import Backend
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.kernel import Launch
from phisdk.triton.library import register_heavy_kernels

if TYPE_CHECKING:
    from phisdk.dialects.c import CDialect


def register(dialect: CDialect, backend: Backend) -> None:
    compiler = CCompiler(
        backend.name, dialect.syntax, dialect.compile, dialect.load, dialect.target
    )
    supported = partial(is_supported, syntax=dialect.syntax)
    # Selection asks whether a call fits just before it is built.
    lowered = lru_cache(16)(partial(lower, supported=supported))

    def fits_the_device(ctx: KernelContext) -> bool:
        """Whether the device has the call's arithmetic, and room for its arguments."""
        if not can_lower(ctx):
            return False
        has_doubles = DataType.float64 in backend.stores(ctx.runtime)
        dtypes = {node.dtype for node in lowered(ctx).loops.nodes}
        return (
            dtypes <= set(REALS)
            and (has_doubles or DataType.float64 not in dtypes)
            and argument_bytes(lowered(ctx)) <= compiler.target(ctx.runtime).argument_bytes
        )

    def build(ctx: KernelContext) -> Launch:
        return bind(ctx, compiler, generate(ctx, compiler.target(ctx.runtime), lowered))

    backend.kernel_compiler = compiler
    register_heavy_kernels(backend)
    register_generated(backend, "generated", build, fits_the_device)
