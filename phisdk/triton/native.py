"""Kernels on a device that has a Triton backend of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

import phisdk_kernels as kernels
from phisdk.codegen.calls import Call, Scratch, Slot, Special
from phisdk.codegen.launch import converted
from phisdk.codegen.python import make_function
from phisdk.codegen.render.triton import render_triton
from phisdk.codegen.target import Target
from phisdk.core.dtype import DataType
from phisdk.core.meta import TensorMeta
from phisdk.core.runtime import Runtime
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.kernel import Launch
from phisdk.ir.statements import Kernel

TORCH_DTYPES = {dtype: getattr(torch, dtype.name) for dtype in DataType}
BOUND: WeakKeyDictionary[KernelContext, tuple[kernels.Plan, bool]] = WeakKeyDictionary()
"""Each bound call's plan, and whether it can report a fault."""
_WARPS_PER_PROCESSOR = 16


class _Scratch:
    def __init__(self, compiler: NativeCompiler, runtime: Runtime, nbytes: int) -> None:
        self.storage = runtime.allocate(nbytes)
        self.data_ptr = partial(compiler.address, runtime, self.storage.handle)


@lru_cache(maxsize=4096)
def _jitted(kernel: Kernel) -> Any:
    return kernels.jit_source(render_triton(kernel), kernel.name)


class NativeCompiler:
    """Takes the parts of a `TritonDialect`."""

    def __init__(
        self,
        address: Callable[[Any, Any], int] | None,
        target: Callable[[Any], Any],
        select: Callable[[Any], None] | None,
        machine: Callable[[Any], kernels.Machine] | None,
    ) -> None:
        self._address, self._target, self._select, self._machine = address, target, select, machine
        self.machine = cache(self._find_machine)

    def address(self, runtime: Runtime, handle: Any) -> int:
        return self._address(runtime.device, handle) if self._address else handle.data_ptr()

    def _find_machine(self, runtime: Runtime) -> kernels.Machine:
        if self._machine:
            return self._machine(runtime.device)
        target = self._target(runtime.device)
        return kernels.Machine(
            str(runtime.place),
            "other",
            0,
            target.warp_size,
            target.processors,
            target.shared_bytes,
            runtime.place.index,
            public=True,
            allocate=partial(_Scratch, self, runtime),
            select=self._select and partial(self._select, runtime.device),
        )

    def target(self, runtime: Runtime) -> Target:
        machine = self.machine(runtime)
        return Target(
            threads=machine.processors * _WARPS_PER_PROCESSOR * machine.warp_size,
            grain=1,
            group_size=4 * machine.warp_size,
            argument_bytes=4096,
            atomic_bytes=8,
            compiles_tiles=True,
            interpreted=machine.wants_large_tiles,
        )

    def bind(
        self,
        ctx: KernelContext,
        plan: kernels.Plan,
        positions: Iterable[int | None],
        *,
        faults: bool = False,
    ) -> Launch:
        """A launch that runs `plan` on the values at `positions` among the outputs, then inputs.

        With `faults`, the address of the device's error word follows them.
        """
        metas, runtime = (*ctx.outputs, *ctx.inputs), ctx.runtime
        scope: dict[str, Any] = {"run": plan.run, "converted": converted, "DataType": DataType}
        scope["address"] = partial(self.address, runtime)
        arguments = [
            "None" if at is None else _argument(f"v{at}", metas[at], parameter, runtime)
            for at, parameter in zip(positions, plan.parameters, strict=False)
        ]
        body = [f"run({', '.join(arguments + ['word'] * faults)})"]
        if faults:
            late = runtime.late_errors
            scope |= {"late": late, "word": self.address(runtime, late.handle)}
            body.append("late.armed = True")
        BOUND[ctx] = plan, faults
        return make_function([f"v{at}" for at in range(len(metas))], body, scope)

    def bind_calls(self, ctx: KernelContext, calls: Sequence[Call]) -> Launch:
        """A launch of generated kernels."""
        given: dict[Any, Any] = {}
        planned = [self._call(ctx, call, given) for call in calls]
        slots = [key for key in given if isinstance(key[0], Slot)]
        word = [given[key] for key in given if key[0] is Special.ERROR_WORD]
        plan = kernels.Plan(
            self.machine(ctx.runtime), [given[key] for key in slots] + word, planned
        )
        return self.bind(ctx, plan, [slot.position for slot, _ in slots], faults=bool(word))

    def _call(self, ctx: KernelContext, call: Call, given: dict[Any, Any]) -> kernels.Call:
        kernel, arguments = call.kernel, []
        for name, dtype in kernel.buffers:
            source, torch_dtype = call.arguments[name], TORCH_DTYPES[dtype]
            fresh = kernels.Buffer(torch_dtype)
            if isinstance(source, Scratch):
                fresh = kernels.Scratch(torch_dtype, source.numel)
            arguments.append(given.setdefault((source, dtype), fresh))
        for name, dtype, _ in kernel.scalars:
            value = call.arguments[name]
            if isinstance(value, Slot):
                arguments.append(
                    given.setdefault((value, dtype), kernels.Scalar(TORCH_DTYPES[dtype]))
                )
            else:
                # Each kind of hint is another binary, so give only those that widen accesses.
                assert isinstance(value, int)
                is_hint = name in call.addressing and value % 4 == 0
                arguments.append(value if is_hint else kernels.Varying(value))
        fixed = (x for x in kernel.scalars if not isinstance(call.arguments[x.name], Slot))
        return kernels.Call(
            _jitted(kernel),
            call.grid[0],
            *arguments,
            wide=all(x.dtype is DataType.int64 for x in fixed),
            num_warps=call.warps,
            # All that a thread can have. Left to choose, NVIDIA's assembler sometimes spills.
            maxnreg=min(255, 65_536 // (32 * call.warps)),
            enable_fp_fusion=kernel.fuses_multiply_add,
        )


def _argument(name: str, meta: TensorMeta | None, parameter: Any, runtime: Runtime) -> str:
    if meta is None:
        return "None"
    if meta.is_number:
        wanted = DataType(parameter.dtype)
        # Triton's launcher widens a number, but never narrows it.
        return f"converted({name}, DataType.{wanted})" if meta.dtype.kind > wanted.kind else name
    if runtime.arrays:
        return f"{name}.data_ptr()"
    return f"address({name}.handle) + {name}.byte_offset"
