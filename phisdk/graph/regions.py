"""Offering a plugin's compiler the largest regions that it can take without making a cycle."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from phisdk.core.errors import KernelError, NoKernelError
from phisdk.core.place import Place
from phisdk.core.runtime import HOST
from phisdk.core.transfer import move
from phisdk.dispatch.backend import RegionCompiler
from phisdk.dispatch.config import MODE, Mode
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.discovery import get_backend, get_runtime
from phisdk.dispatch.kernel import Kernel, Launch
from phisdk.dispatch.op import Op
from phisdk.dispatch.params import Inputs, Operands
from phisdk.dispatch.selection import select
from phisdk.graph.constants import EnginesByWeights, Weights
from phisdk.graph.inlining import spelled_out
from phisdk.graph.program import Buffer, Drawn, Node, Program, Value
from phisdk.graph.replay import Replay, runs_directly
from phisdk.graph.scope import Scope

Claim = Callable[[Node], bool]


def _declaration(written: Inputs, read: Operands, launch: Hashable, observed: bool) -> None:
    """Part of a program, which a plugin's compiler made into one launch."""


@cache
def _op(outputs: int) -> Op:
    return Op("region", _declaration, output_count=outputs, mutates=("written",))


def default_launch(program: Program) -> Launch:
    """`launch(*outputs, *inputs)` on tensors, which runs a region's own kernels one by one."""
    replay, count = (
        Replay(program, MODE.get().changed(observed=False), into=True),
        len(program.outputs),
    )

    def launch(*data: Any) -> None:
        replay([*data[count:], *data[:count]])

    return launch


def kernel_of(ctx: KernelContext) -> Kernel:
    """The kernel of a node that was offered to a compiler of any op."""
    kernel = select(ctx).kernel
    if kernel is None:
        raise NoKernelError(f"{ctx.place} has no kernel for {ctx}")
    return kernel


def claim_ops(program: Program, mode: Mode) -> Program:
    """For compilers that name their ops: these see them whole, before fusion and placement."""
    for place, compiler in _compilers(program):
        if (ops := compiler.ops) is not None:
            forced = {op for op in ops if mode.forces(op.name, op.computes)}
            claim = _among(ops - forced)
            program = _in_claimed_ops(program, place, claim, mode)
            program = _claimed(program, place, compiler, claim, mode)
    return program


def _in_claimed_ops(program: Program, place: Place, claim: Claim, mode: Mode) -> Program:
    """A `fused` op has no name to claim it by, so it becomes its parts if all those are claimed."""

    def parts(node: Node) -> list[Node]:
        if node.name != "fused" or not can_join(node, place) or claim(node):
            return [node]
        found = [] if mode.forces("fused") else spelled_out(node)
        return found if found and all(map(claim, found)) else [node]

    return program.with_nodes(part for node in program.nodes for part in parts(node))


def _among(ops: frozenset[Op]) -> Claim:
    return lambda node: node.ctx.op in ops and select(node.ctx).route not in ("allocate", "trivial")


def claim_launches(program: Program, mode: Mode) -> Program:
    """For compilers that take any op: these see the launches that would otherwise run."""

    def claim(node: Node) -> bool:
        return not node.ctx.op.initializes or runs_directly(node, mode) is not None

    for place, compiler in _compilers(program):
        if compiler.ops is None:
            program = _claimed(program, place, compiler, claim, mode)
    return program


def _compilers(program: Program) -> Iterator[tuple[Place, RegionCompiler]]:
    for place in sorted({node.ctx.runtime.place for node in program.nodes}):
        if compiler := get_backend(place).region_compiler:
            yield place, compiler


def can_join(node: Node, place: Place) -> bool:
    """Whether a region on `place` may hold it. A compiled region would repeat random numbers."""
    local = all(value.meta.place is place for value in (*node.reads, *node.outputs))
    return local and Drawn not in map(type, node.inputs)


def count_touches(nodes: Sequence[Node]) -> Counter[Buffer]:
    return Counter(x.buffer for node in nodes for x in (*node.reads, *node.outputs))


def _claimed(
    program: Program, place: Place, compiler: RegionCompiler, claim: Claim, mode: Mode
) -> Program:
    def takes(node: Node) -> bool:
        return can_join(node, place) and claim(node)

    stages = stages_of(program.nodes, takes)
    touches = count_touches(program.nodes)
    touches.update(program.returned())
    weights = {program.inputs[name].buffer for name in program.weights}
    lasting = {x.buffer for name, x in program.inputs.items() if name not in program.spent}
    nodes, changed = [], False
    for stage in sorted(stages):
        members, is_claimed = stages[stage], stage % 2
        offered = _region(members, touches, weights, lasting) if is_claimed else None
        region = offered and _compiled(offered, place, compiler, mode)
        nodes += [region] if region else members
        changed |= bool(region)
    return program.with_nodes(nodes) if changed else program


def stages_of(nodes: Sequence[Node], takes: Claim) -> dict[int, list[Node]]:
    """Claimed nodes in odd stages and others in even ones, each as early as it can be."""
    written: defaultdict[Buffer, int] = defaultdict(int)
    touched: defaultdict[Buffer, int] = defaultdict(int)
    stages: defaultdict[int, list[Node]] = defaultdict(list)
    for node in nodes:
        after = [written[x.buffer] for x in node.reads] + [touched[x.buffer] for x in node.updates]
        stage = max(after, default=0)
        stage += stage % 2 != takes(node)
        stages[stage].append(node)
        for value in (*node.reads, *node.outputs):
            touched[value.buffer] = max(touched[value.buffer], stage)
        for value in (*node.outputs, *node.updates):
            written[value.buffer] = stage
    return stages


def _region(
    nodes: list[Node], touches: Counter[Buffer], weights: set[Buffer], lasting: set[Buffer]
) -> Program:
    """One input for each buffer from outside, those that it writes to first."""
    made = {value.buffer: value for node in nodes for value in node.made}
    views: defaultdict[Buffer, list[Value]] = defaultdict(list)
    for node in nodes:
        for value in (*node.reads, *node.outputs):
            views[value.buffer].append(value)
    updated = {value.buffer for node in nodes for value in node.updates}
    outside = sorted((x for x in views if x not in made), key=lambda x: x not in updated)
    inputs = {f"x{at}": _covering(views[buffer]) for at, buffer in enumerate(outside)}
    outputs = [value for x, value in made.items() if touches[x] > len(views[x])]
    kept = frozenset(name for name, value in inputs.items() if value.buffer in weights)
    last = {x for x in outside if touches[x] == len(views[x]) and x not in lasting}
    spent = frozenset(name for name, value in inputs.items() if value.buffer in last)
    return Program(inputs, nodes, outputs, kept, spent=spent)


def _covering(views: list[Value]) -> Value:
    if len(set(views)) == 1:
        return views[0]
    start, end = min(view.start for view in views), max(view.end for view in views)
    whole = [x for x in views if (x.start, x.end) == (start, end) and x.meta.is_dense]
    meta = min(views, key=lambda view: view.meta.dtype.itemsize).meta
    size = meta.dtype.itemsize
    return (
        whole[0]
        if whole
        else Value(views[0].buffer, meta.view(((end - start) // size,)), start // size)
    )


def region_node(
    place: Place,
    members: Sequence[Node],
    written: Sequence[Value],
    read: Sequence[Value],
    outputs: Sequence[Value],
    mode: Mode,
) -> Node:
    """One node in place of `members`. The caller sets the attribute "launch"."""
    inputs = (*written, *read)
    results = tuple(value.meta for value in outputs)
    dtypes, runtime = tuple(meta.dtype for meta in results), get_runtime(place)
    ranges = (range(len(written)), range(len(written), len(inputs)))
    attrs: dict[str, Any] = {"launch": None, "observed": mode.observed}
    metas, op = tuple(value.meta for value in inputs), _op(len(outputs))
    dtype = members[0].ctx.dtype
    ctx = KernelContext(op, runtime, dtype, metas, ranges, attrs, results, False, dtypes)
    parts = [part for x in members if x.ctx.op.initializes for part in x.parts or (x.name,)]
    return Node(ctx, inputs, tuple(outputs), members[-1].source, parts=tuple(parts))


def _compiled(region: Program, place: Place, compiler: RegionCompiler, mode: Mode) -> Node | None:
    inputs, updated = tuple(region.inputs.values()), region.updated()
    written = sum(value.buffer in updated for value in inputs)
    node = region_node(
        place, region.nodes, inputs[:written], inputs[written:], region.outputs, mode
    )
    if not node.parts:
        return None
    ctx = node.ctx
    try:
        if compiler.constant_weights:
            ctx.attrs["launch"] = _launch_by_weights(ctx, region, compiler)
        else:
            ctx.attrs["launch"] = compiler.compile(ctx, region)
    except Exception as error:
        raise ctx.runtime.failure("compiling a region", error, KernelError)  # noqa: B904
    return None if ctx.attrs["launch"] is None else node


def _launch_by_weights(ctx: KernelContext, region: Program, compiler: RegionCompiler) -> Launch:
    """Compiles on the first run with each set of weights, when their values are known."""
    engines: EnginesByWeights[Launch] = EnginesByWeights()
    names = dict(enumerate(region.inputs, len(region.outputs)))
    updated = region.updated()
    slots = [
        at
        for at, name in names.items()
        if name in region.weights and region.inputs[name].buffer not in updated
    ]

    def compiled(constants: Weights, known: Launch | None) -> Launch:
        if known:
            return known
        # Copies, since a launch that kept the weights themselves would never be freed.
        values = {names[at]: move(weight, HOST) for at, weight in constants.items()}
        program = replace(region, weights=frozenset(values), scope=Scope(values))
        return compiler.compile(ctx, program) or default_launch(region)

    return lambda *tensors: engines.get({at: tensors[at] for at in slots}, compiled)(*tensors)
