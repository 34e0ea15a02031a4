"""Plans of the kernel library on a device with a C compiler, by way of TTIR."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any

import phisdk_kernels as kernels
from phisdk.codegen import launch
from phisdk.codegen.calls import Argument, Call, Scratch, Slot
from phisdk.codegen.compiler import CCompiler
from phisdk.codegen.target import Target
from phisdk.core.dtype import DataType
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.kernel import Launch
from phisdk.triton.arguments import flattened
from phisdk.triton.backend import TARGET, register_backend
from phisdk.triton.translated import translated


@cache
def machine_for(target: Target) -> kernels.Machine:
    if target.is_serial and target.grain > 1:
        return kernels.processor(target.threads)
    processors = max(target.threads // 1024, 1)
    return kernels.Machine("a GPU", "other", 0, 32, processors, max(target.shared_bytes, 32 << 10))


def bind(
    ctx: KernelContext, compiler: CCompiler, plan: kernels.Plan, positions: Iterable[int | None]
) -> Launch:
    register_backend()
    pairs = zip(plan.parameters, positions, strict=False)
    sources: dict[Any, Argument] = {x: Slot(at) for x, at in pairs if x and at is not None}

    def argument(value: Any) -> Argument:
        if isinstance(value, kernels.Scratch):
            return sources.setdefault(value, Scratch(DataType(value.dtype), value.numel))
        return sources[value] if isinstance(value, (kernels.Buffer, kernels.Scalar)) else value

    calls = []
    for call in plan.calls:
        signature = call.signature().without_hints()
        ttir = kernels.compile_kernel(signature, (TARGET.backend, TARGET.arch, TARGET.warp_size))
        kernel = translated(ttir.kernel.decode(), call.options["enable_fp_fusion"])
        values = map(argument, flattened(signature.types, call.arguments))
        arguments = {x.name: value for x, value in zip(kernel.parameters, values, strict=True)}
        across, down, deep = call.grid
        # Dispatch gives an output memory of its own.
        calls.append(
            Call(
                kernel.for_device(ctx.runtime, False), (across, down, deep), arguments, kernel.work
            )
        )
    return launch.bind(ctx, compiler, calls)
