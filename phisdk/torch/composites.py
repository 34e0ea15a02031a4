"""PyTorch's decomposition of an op as a lowering: traced once for each signature, then fused."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch

from phisdk import ops
from phisdk.core.shapes import contiguous_strides
from phisdk.core.tensor import Tensor
from phisdk.dispatch.config import MODE, Mode, config
from phisdk.dispatch.overlap import refuse_partial_overlap
from phisdk.dispatch.plan_cache import remember
from phisdk.dispatch.tracing import tracing
from phisdk.graph.copies import drop_copies
from phisdk.graph.fusion import fuse, fuses_whole
from phisdk.graph.inlining import inline
from phisdk.graph.program import Program
from phisdk.graph.recording import Recorder
from phisdk.graph.redundancy import drop_dead
from phisdk.graph.replay import Replay
from phisdk.ops._declare import result_strides
from phisdk.ops._overflow import fits
from phisdk.torch._private import Overload
from phisdk.torch.aten import Decline
from phisdk.torch.aten._arguments import with_strides
from phisdk.torch.schemas import signature
from phisdk.torch.tensors import unwrap, wrap

MAX_TRACES = 8
"""How many sets of Python scalars are traced for one set of shapes and dtypes."""

Runner = Callable[[list[Tensor]], Any]
"""From the tensors of a call to its results."""


def traced_lowering(op: Overload, decompose: Callable[..., Any]) -> Callable[..., Any]:
    """`decompose` takes and gives PyTorch's tensors. What cannot be traced is declined."""
    name, pointwise = signature(op).name, torch.Tag.pointwise in op.tags
    runners: dict[Any, Runner] = {}
    trace_counts: dict[Any, Callable[[], int]] = {}
    current_mode, default_dtype = MODE.get, torch.get_default_dtype

    def lowering(*args: Any, out: Tensor | None = None, **options: Any) -> Any:
        key: list[Any] = [current_mode(), default_dtype()]
        tensors = []
        for x in args:
            if x.__class__ is Tensor:
                key.append(x.meta)
                tensors.append(x)
            else:
                key.append(repr(x))  # Unlike the numbers, it tells 0, 0.0 and -0.0 apart.
        if options:
            key.append(repr(options))
        if out is not None:
            in_place = _is_in_place(name, out, tensors)
            key.append(in_place or (out.meta,))
            tensors += [] if in_place else [out]
        run = runners.get(tuple(key))
        return run(tensors) if run else first_call(tuple(key), tensors, args, options, out)

    def first_call(key: Any, tensors: list[Tensor], args: Any, options: Any, out: Any) -> Any:
        mode = current_mode()
        if mode.tracing or not tensors or any(isinstance(x, Tensor) for x in options.values()):
            raise Decline("it is part of a program already, or has no tensors to trace")
        shapes = tuple(part for part in key if not isinstance(part, str))
        count = trace_counts.get(shapes) or itertools.count().__next__
        remember(trace_counts, shapes, count)
        if count() >= MAX_TRACES:
            return lowering(*_floats_as_tensors(args, tensors), out=out, **options)
        try:
            program, present = _record(decompose, pointwise, args, options, out)
        except Exception as error:
            # Run op by op, the call either succeeds or raises its own error.
            run: Runner = partial(_decline, f"it cannot be traced: {error}")
        else:
            run = _runner(program, present, len(tensors), mode)
        remember(runners, key, run)
        return run(tensors)

    return lowering


def _decline(reason: str, tensors: list[Tensor]) -> None:
    raise Decline(reason)


def _is_in_place(name: str, out: Tensor, tensors: Sequence[Tensor]) -> bool:
    """Whether `out` is the first tensor. A program takes any others to be apart from it."""
    in_place = out is tensors[0]
    for x in tensors[in_place:]:
        if x.storage is out.storage:
            refuse_partial_overlap(name, out, x)
            raise Decline("the output shares memory with an input")
    return in_place


def _floats_as_tensors(args: Sequence[Any], tensors: Sequence[Tensor]) -> list[Any]:
    """Floats that keep changing become inputs of one more program."""
    first, floats = tensors[0], [x for x in args if type(x) is float]
    dtypes = {x.dtype for x in tensors if x.dtype.is_float}
    promotes_alike = first.ndim and dtypes == {first.dtype}
    if not (floats and promotes_alike and all(fits(x, first.dtype) for x in floats)):
        raise Decline("its scalar arguments keep changing")
    wide = first.dtype.compute
    return [ops.full((), x, wide, first.place) if type(x) is float else x for x in args]


def _record(
    decompose: Callable[..., Any], pointwise: bool, args: Any, options: Any, out: Any
) -> tuple[Program, list[bool]]:
    """The program, and which of the op's results it gives. The others are None."""
    recorder = Recorder()
    inputs = {
        at: recorder.input(f"#{at}", x.meta) for at, x in enumerate(args) if isinstance(x, Tensor)
    }
    target = None
    if out is not None:
        first = min(inputs)
        target = inputs[first] if out is args[first] else recorder.input("out", out.meta)
    given = [wrap(inputs[at]) if at in inputs else x for at, x in enumerate(args)]
    with tracing(recorder), config(fallback="error"):
        made = decompose(*given, **options)
        made = made if isinstance(made, tuple) else (made,)
        results = [unwrap(x) for x in made if x is not None]
        if target is not None:
            if (results[0].shape, results[0].dtype) != (target.shape, target.dtype):
                raise Decline("the output must be resized or cast")
            results = [ops.copy_(target, results[0])]
        elif pointwise:
            results = [_in_operand_order(x, inputs.values()) for x in results]
    return recorder.finish(results), [x is not None for x in made]


def _in_operand_order(x: Tensor, operands: Iterable[Tensor]) -> Tensor:
    """The strides that one elementwise kernel gives, which a chain of them may not."""
    strides = result_strides(x.shape, [operand.meta for operand in operands])
    return with_strides(x, strides or contiguous_strides(x.shape))


def _runner(program: Program, present: list[bool], count: int, mode: Mode) -> Runner:
    """Each op runs where an eager call would run it, so nothing is placed, folded or captured."""
    passes = mode.changed(observed=False)
    program = drop_dead(inline(program, passes, lambda node: not fuses_whole(node)))
    replay = Replay(fuse(drop_copies(program, passes), passes), mode)
    constants = [program.scope[name] for name in list(program.inputs)[count:]]
    if present == [True]:
        return lambda tensors: replay(tensors + constants)[0]

    def run(tensors: list[Tensor]) -> tuple[Tensor | None, ...]:
        results = iter(replay(tensors + constants))
        return tuple([next(results) if is_present else None for is_present in present])

    return run
