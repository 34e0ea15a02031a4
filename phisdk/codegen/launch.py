"""The warm path of kernels in C: pack their arguments, and queue them."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

from phisdk.codegen.calls import Argument, Call, Scratch, Slot, Special
from phisdk.codegen.compiler import CCompiler, Compiled
from phisdk.codegen.python import make_function
from phisdk.core.dtype import DataType
from phisdk.core.errors import PreconditionError
from phisdk.core.host import host_number
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.kernel import Launch
from phisdk.ir.tiles import Tile

FORMATS = {
    DataType.bool: "?", DataType.int8: "b", DataType.int16: "h", DataType.int32: "i",
    DataType.int64: "q", DataType.float16: "H", DataType.bfloat16: "H", DataType.float32: "f",
    DataType.float64: "d",
}  # fmt: skip
"""For `struct`. A narrow float is passed as its bits."""


def padding(fields: Sequence[Tile]) -> int:
    """The bytes that C adds after the last member of the struct."""
    return -sum(field.dtype.itemsize for field in fields) % 8


def converted(value: complex, dtype: DataType) -> Any:
    return host_number(value, dtype).item()


def bind(ctx: KernelContext, compiler: CCompiler, calls: Sequence[Call]) -> Launch:
    """A launch that makes the calls in order."""
    writer = _LaunchWriter(ctx)
    for call in calls:
        writer.call(call, compiler.compiled(ctx.runtime, call.kernel))
    slots = range(len(ctx.outputs) + len(ctx.inputs))
    return make_function([f"a{slot}" for slot in slots], writer.lines(), writer.scope)


class _LaunchWriter:
    def __init__(self, ctx: KernelContext) -> None:
        self.runtime = ctx.runtime
        self.scope: dict[str, Any] = {
            "allocate": ctx.runtime.allocate,
            "converted": converted,
            "packing_errors": (OverflowError, struct.error),
            "uninitialised": partial(PreconditionError, "a tensor is uninitialised"),
        }
        self.tensors: dict[Slot, str] = {}
        self.scratch: dict[Scratch, str] = {}
        self.body: list[str] = []

    def lines(self) -> list[str]:
        handles = [f"{name} = a{slot}._storage.handle" for (slot,), name in self.tensors.items()]
        is_missing = " or ".join(f"{name} is None" for name in self.tensors.values())
        arming = ["late.armed = True"] * ("late" in self.scope)
        return [*handles, f"if {is_missing}:", "    raise uninitialised()", *self.body, *arming]

    def constant(self, value: Any) -> str:
        name = f"c{len(self.scope)}"
        self.scope[name] = value
        return name

    def handle(self, argument: Argument) -> str:
        if isinstance(argument, Slot):
            return self.tensors.setdefault(argument, f"h{argument.position}")
        if isinstance(argument, Scratch):
            if argument not in self.scratch:
                name = self.scratch[argument] = f"s{len(self.scratch)}"
                nbytes = self.constant(argument.numel * argument.dtype.itemsize)
                self.body.append(f"{name} = allocate({nbytes})")
            return f"{self.scratch[argument]}.handle"
        assert argument is Special.ERROR_WORD
        self.scope["late"] = self.runtime.late_errors
        return "late.handle"

    def call(self, call: Call, compiled: Compiled) -> None:
        geometry = compiled.geometry(call.grid, call.work)
        buffers = {name: call.arguments[name] for name, _ in call.kernel.buffers}
        handles = list(map(self.handle, buffers.values()))
        if geometry.workspace_bytes:
            handles.append(self.handle(Scratch(DataType.uint8, geometry.workspace_bytes)))
        values = call.arguments | geometry.scalars
        values |= {name: 0 for name, given in buffers.items() if not isinstance(given, Slot)}

        # Each run of fixed fields is packed now, as one string of bytes.
        layout, given, checked = "=", [], []
        for is_fixed, run in groupby(
            compiled.fields, lambda x: not isinstance(values[x.name], Slot)
        ):
            fields = list(run)
            formats = "".join(FORMATS[field.dtype] for field in fields)
            if is_fixed:
                fixed = struct.pack(f"={formats}", *(values[field.name] for field in fields))
                layout += f"{len(fixed)}s"
                given.append(self.constant(fixed))
                checked.append(given[-1])
                continue
            layout += formats
            for name, dtype, _ in fields:
                slot = values[name]
                assert isinstance(slot, Slot)
                given.append(f"a{slot.position}" + ".offset" * (name in buffers))
                is_offset = name in buffers
                checked.append(
                    given[-1] if is_offset else f"converted({given[-1]}, {self.constant(dtype)})"
                )
        pack = self.constant(struct.Struct(f"{layout}{padding(compiled.fields)}x").pack)
        run_kernel, items = self.constant(compiled.run), self.constant(geometry.items)
        self.body += [
            "try:",
            f"    arguments = {pack}({', '.join(given)})",
            "except packing_errors:",
            f"    arguments = {pack}({', '.join(checked)})",
            f"{run_kernel}({items}, arguments, {', '.join(handles)})",
        ]
