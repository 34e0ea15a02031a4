"""From a call to the launch of its generated kernels."""

from __future__ import annotations

import torch

from phisdk.plugin import Arg, DataType, KernelContext, Launch, Lowered, errors, lower, lower_matmul
from phisdk_gpu.binding import TORCH_DTYPES, bind
from phisdk_gpu.generated.expressions import carrier, is_supported
from phisdk_gpu.generated.printer import print_loops
from phisdk_gpu.generated.tiling import arrange
from phisdk_kernels import Buffer, Call, Machine, Plan, Scalar, Scratch, Varying, jit_source
from phisdk_kernels.launch.spec import ceil_div


def has_real_numbers(ctx: KernelContext) -> bool:
    return not any(meta.dtype.is_complex for _, _, meta in ctx.slots())


def widen_for_atomics(ctx: KernelContext, name: str) -> Arg | None:
    """No atomic addition takes an integer of under 32 bits."""
    narrow = ctx.attrs["accumulate"] and not ctx.dtype.is_float and ctx.dtype.itemsize < 4
    return Arg(dtype=DataType.int32) if narrow and name != "index" else None


def build(ctx: KernelContext) -> Launch:
    lowered = (lower_matmul if ctx.op.name == "matmul" else lower)(ctx, is_supported)
    loops, metas = lowered.loops, (*ctx.outputs, *ctx.inputs)
    carriers = tuple(carrier(metas[number.slot].dtype, number.dtype) for number in loops.numbers)
    positions = [x.slot for x in loops.operands if x.dtype] + [n.slot for n in loops.numbers]
    plan = plan_loops(ctx.device.machine, lowered, carriers)
    return bind(ctx, plan, positions, faults=bool(loops.faults))


def _hinted(value: int) -> int:
    """Each kind of hint is another binary, so give only those that allow wider accesses."""
    return Varying(value) if value % 4 else value


def _integers(lowered: Lowered) -> list[int]:
    loops = lowered.loops
    addressing: set[int | str] = {*loops.outer[1:], *loops.inner[1:]}
    for operand in loops.operands:
        addressing.update(step for step in operand.outer + operand.inner if operand.dtype)
    for node in loops.nodes:
        if node.kind == "mul" and node.args[1].kind == "size":  # the stride of an indexed axis
            addressing.add(node.args[1].value)
    values = lowered.values
    return [(_hinted if name in addressing else Varying)(values[name]) for name in loops.integers]


def plan_loops(machine: Machine, lowered: Lowered, carriers: tuple[DataType, ...]) -> Plan:
    lowered, tiling = arrange(machine, lowered)
    loops, rows, length = lowered.loops, lowered.rows, lowered.length
    source = print_loops(loops, tiling.form, carriers)
    given: list[Buffer | Scalar] = [
        Buffer(TORCH_DTYPES[x.dtype]) for x in loops.operands if x.dtype
    ]
    given += [Scalar(TORCH_DTYPES[dtype]) for dtype in carriers]
    word = Buffer(torch.int32) if loops.faults else None
    chunk = ceil_div(length, tiling.parts * tiling.block) * tiling.block
    parts = ceil_div(length, chunk)
    partials = [Scratch(TORCH_DTYPES[dtype], rows * parts) for dtype in source.partials]
    rows_adjoin = any(x.outer[-1] == 1 and (x.varies or not loops.inner) for x in loops.operands)
    shared = (
        *given, *_integers(lowered), *partials, word,
        (_hinted if rows_adjoin else Varying)(rows), _hinted(length), Varying(parts),
    )  # fmt: skip
    tiles, calls = ceil_div(rows, tiling.rows), []
    if tiles * parts >= 2**31:
        raise errors.LimitError(f"{rows * length:,} elements need more than 2**31 programs")
    for name in source.kernels:
        spread = parts if source.ends_along_rows or name != source.kernels[-1] else 1
        call = Call(
            jit_source(source.text, name), tiles * spread, *shared,
            Varying(spread), _hinted(chunk), tiling.rows, tiling.block, tiling.most_parts,
            wide=loops.wide, num_warps=tiling.warps, maxnreg=tiling.registers,
            # A fused multiply-add would make x * y - max(x * y) differ from zero at the maximum.
            enable_fp_fusion=False,
        )  # fmt: skip
        calls.append(call)
    return Plan(machine, given + [word] * bool(word), calls)
