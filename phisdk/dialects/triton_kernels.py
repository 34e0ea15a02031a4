"""The kernels of a backend with a `TritonDialect`."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from phisdk.codegen.emit import generate
from phisdk.codegen.lowering import can_lower, lower
from phisdk.codegen.render.triton import is_supported
from phisdk.core.device import ArrayDevice
from phisdk.core.dtype import REALS, DataType
from phisdk.core.errors import PluginError
from phisdk.dialects.generated import register_generated
from phisdk.dispatch.backend import Backend
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.kernel import Arg, Launch
from phisdk.triton.library.registry import register_all_kernels
from phisdk.triton.native import NativeCompiler

if TYPE_CHECKING:
    from phisdk.dialects.triton import TritonDialect


def register(dialect: TritonDialect, backend: Backend) -> None:
    if not (dialect.address or issubclass(backend.device, ArrayDevice)):
        raise PluginError("a TritonDialect needs `address` to turn a handle into a pointer")
    compiler = NativeCompiler(dialect.address, dialect.target, dialect.select, dialect.machine)
    lowered = partial(lower, supported=is_supported)

    def has_real_numbers(ctx: KernelContext) -> bool:
        if any(meta.dtype.is_complex for _, _, meta in ctx.slots()) or not can_lower(ctx):
            return False
        return all(node.dtype in REALS for node in lowered(ctx).loops.nodes)

    def build(ctx: KernelContext) -> Launch:
        return compiler.bind_calls(ctx, generate(ctx, compiler.target(ctx.runtime), lowered))

    backend.kernel_compiler = compiler
    register_all_kernels(backend)
    atomics = {"arg_for": _widen_for_atomics}
    register_generated(backend, "triton_generated", build, has_real_numbers, scatter_=atomics)


def _widen_for_atomics(ctx: KernelContext, name: str) -> Arg | None:
    """No atomic addition of Triton's takes an integer of under 32 bits."""
    narrow = ctx.attrs["accumulate"] and not ctx.dtype.is_float and ctx.dtype.itemsize < 4
    return Arg(dtype=DataType.int32) if narrow and name != "index" else None
