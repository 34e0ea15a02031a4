"""The warm path of a generated kernel: pack its arguments, and queue it."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from phisdk.codegen.c.dialect import Run
from phisdk.codegen.c.source import Signature, passed_as
from phisdk.core.dtype import DataType
from phisdk.core.errors import PreconditionError
from phisdk.core.host import host_number
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.kernel import Launch

_FORMATS = {
    DataType.bool: "?7x", DataType.int64: "q", DataType.float32: "f4x", DataType.float64: "d",
}  # fmt: skip


def bind(
    ctx: KernelContext,
    run: Run,
    signature: Signature,
    items: int,
    passes: Sequence[dict[str, int]],
    scratch_bytes: int = 0,
) -> Launch:
    """A launch that runs the kernel once for each set of run-time integers in `passes`."""
    count = len(signature.integers)
    integers = struct.Struct(f"={count}q" if signature.wide else f"={count}i{count % 2 * 4}x")
    packed = [integers.pack(*(values[name] for name in signature.integers)) for values in passes]
    numbers = "".join(_FORMATS[passed_as(number.dtype)] for number in signature.numbers)
    pack = struct.Struct(f"={len(signature.tensors)}q{numbers}{integers.size}s").pack
    factory = _factory(signature, len(ctx.outputs) + len(ctx.inputs), len(packed))
    late = ctx.runtime.late_errors if signature.faults else None
    return factory(run, items, pack, late, partial(ctx.runtime.allocate, scratch_bytes), *packed)


def _converted(value: complex, dtype: DataType) -> Any:
    return host_number(value, dtype).item()


@lru_cache(maxsize=1024)
def _factory(signature: Signature, slots: int, passes: int) -> Callable[..., Launch]:
    """Straight-line code, since loops here would cost as much as the driver's own launch."""
    handles = [f"h{i}" for i in range(len(signature.tensors))]
    offsets = [f"a{x.slot}.offset" for x in signature.tensors]
    numbers = [f"a{number.slot}" for number in signature.numbers]
    converted = [f"converted(a{slot}, DataType.{dtype})" for _, slot, dtype in signature.numbers]
    body = [
        f"{h} = a{x.slot}._storage.handle" for h, x in zip(handles, signature.tensors, strict=True)
    ]
    body += [f"if {' or '.join(f'{h} is None' for h in handles)}:", "    raise uninitialised()"]
    if signature.scratch:
        body.append("scratch = allocate()")
    buffers = handles + ["scratch.handle"] * signature.scratch + ["late.handle"] * signature.faults
    for i in range(passes):
        body += [
            "try:",
            f"    arguments = pack({', '.join([*offsets, *numbers])}, integers{i})",
            "except (OverflowError, struct.error):",
            f"    arguments = pack({', '.join([*offsets, *converted])}, integers{i})",
            f"run(items, arguments, {', '.join(buffers)})",
        ]
    body += ["late.armed = True"] * signature.faults
    bound = ", ".join(f"integers{i}" for i in range(passes))
    lines = [
        f"def factory(run, items, pack, late, allocate, {bound}):",
        f"    def launch({', '.join(f'a{slot}' for slot in range(slots))}):",
        *(f"        {line}" for line in body),
        "    return launch",
    ]
    uninitialised = partial(PreconditionError, "a tensor is uninitialised")
    scope: dict[str, Any] = {"struct": struct, "DataType": DataType, "converted": _converted}
    scope["uninitialised"] = uninitialised
    exec(compile("\n".join(lines), "<phisdk generated launch>", "exec"), scope)
    return scope["factory"]
