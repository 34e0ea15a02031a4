"""A region as one command list: recorded once against fixed offsets, and queued as one entry."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

from phisdk.plugin import (
    DataType,
    KernelContext,
    Launch,
    Program,
    Tensor,
    TensorMeta,
    Value,
    host_view,
    kernel_of,
    plan_workspace,
)
from phisdk_sim.kernels import queued


@lru_cache(maxsize=8192)
def _device_code(ctx: KernelContext) -> Launch | None:
    """What a kernel puts on the queue. None for one that does its own launching."""
    build = kernel_of(ctx).build
    return build.args[0](ctx) if isinstance(build, partial) and build.func is queued else None


def command_list(ctx: KernelContext, program: Program) -> Launch | None:
    """Declines while observers watch, since they should see each kernel."""
    nodes = [node for node in program.nodes if node.ctx.op.initializes]
    if ctx.attrs["observed"] or len(nodes) < 2:
        return None
    workspace = plan_workspace(program)
    # A list holds its inputs and outputs throughout, which is dear in a backward pass.
    largest = max((value.meta.nbytes for node in nodes for value in node.made), default=0)
    if workspace.extra > (0 if program.spent else largest):
        return None
    views: dict[tuple[int, TensorMeta, int], int] = {}
    numbers: list[Any] = []

    def operand(x: Any) -> int:
        """Views are counted from the front of the list of operands, and numbers from the back."""
        if type(x) is not Value:
            numbers.append(x)
            return -len(numbers)
        home, start = workspace.address(x)
        return views.setdefault((home, x.meta, start // x.meta.dtype.itemsize), len(views))

    commands = []
    for node in nodes:
        if (code := _device_code(node.ctx)) is None:
            return None
        commands.append((node.name, code, [operand(x) for x in (*node.outputs, *node.inputs)]))
    numbers.reverse()

    def run(memories: Sequence[Any]) -> None:
        operands = [host_view(memories[home], meta, at) for home, meta, at in views] + numbers
        try:
            for name, code, positions in commands:  # noqa: B007 (the error names it)
                code(*[operands[position] for position in positions])
        except Exception as error:
            error.args = (f"{name}: {error}",)
            raise

    runtime, device = ctx.runtime, ctx.device
    metas = (*ctx.outputs, *ctx.inputs)
    sizes = [*(meta.span * meta.dtype.itemsize for meta in metas), workspace.nbytes]
    spans = [TensorMeta(ctx.place, DataType.uint8, (size,)) for size in sizes]

    def launch(*tensors: Tensor) -> None:
        scratch = Tensor.allocate(spans[-1], runtime)
        pairs = zip((*tensors, scratch), spans, strict=True)
        memories = [device.view(Tensor(span, x.storage, x.byte_offset)) for x, span in pairs]
        device.launch("a command list", run, memories)

    return launch
