"""How a call would run, and why, without running or compiling anything."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from phisdk.core.errors import DTypeError
from phisdk.dispatch.config import MODE
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.entry import clean_arguments, clean_outs
from phisdk.dispatch.infer import infer
from phisdk.dispatch.kernel import KernelKey
from phisdk.dispatch.op import find_op
from phisdk.dispatch.planner import movement, preparation
from phisdk.dispatch.selection import Choice, select, trace_function
from phisdk.dispatch.tracing import tracing
from phisdk.dispatch.transforms import Step, bytes_moved


@dataclass
class Explanation:
    context: KernelContext
    choice: Choice
    transforms: list[tuple[str, Step]]
    """Each step of PrepareData, with the argument that it is for."""
    parts: list[Explanation]
    """The calls that a rewrite or a decomposition makes."""

    @property
    def key(self) -> KernelKey | None:
        kernel, dtype = self.choice.kernel, self.choice.dtype
        return KernelKey(kernel.backend, kernel.layout, dtype) if kernel and dtype else None

    @property
    def bytes_moved(self) -> int:
        own = bytes_moved([step for _, step in self.transforms])
        return own + sum(part.bytes_moved for part in self.parts)

    def walk(self) -> Iterator[Explanation]:
        yield self
        for part in self.parts:
            yield from part.walk()

    def as_dict(self) -> dict[str, Any]:
        choice = self.choice
        return {
            "op": self.context.op.name,
            "call": repr(self.context),
            "place": str(self.context.place),
            "route": choice.route,
            "kernel": choice.kernel and choice.kernel.name,
            "key": self.key and str(self.key),
            "reason": choice.reason,
            "passed_over": [{"kernel": name, "reason": why} for name, why in choice.passed_over],
            "transforms": [
                {
                    "argument": name,
                    "kind": step.kind,
                    "from": repr(step.source),
                    "to": repr(step.target),
                    "bytes": step.nbytes,
                }
                for name, step in self.transforms
            ],
            "bytes_moved": self.bytes_moved,
            "parts": [part.as_dict() for part in self.parts],
        }

    def __str__(self) -> str:
        choice = self.choice
        route = f"kernel {choice.kernel.name} {self.key}" if choice.kernel else choice.route
        lines = [f"{route} on {self.context.place}"]
        if choice.route == "fallback":
            lines = [f"falls back from {self.context.place} to cpu: {choice.reason}"]
        else:
            lines += [f"passed over {name}: {why}" for name, why in choice.passed_over]
        lines += [f"{name}: {step}" for name, step in self.transforms]
        details = "\n".join([*lines, *map(str, self.parts)])
        return f"{self.context!r}\n{textwrap.indent(details, '  ')}"


def explain(op: Any, /, *args: Any, out: Any = None, **kwargs: Any) -> Explanation:
    """The kernel that `op(*args, **kwargs)` would run, those passed over, and each transform."""
    declared = find_op(op)
    try:
        bound = inspect.signature(declared.function).bind(*args, **kwargs)
    except TypeError as error:
        raise DTypeError(f"{declared}: {error}") from None
    bound.apply_defaults()
    arguments = clean_arguments(declared, [bound.arguments[p.name] for p in declared.params])
    return explain_context(infer(declared, arguments, clean_outs(declared, out)))


def explain_context(ctx: KernelContext) -> Explanation:
    choice = select(ctx, MODE.get())
    if choice.route in ("allocate", "move"):
        steps = movement(ctx) if choice.route == "move" else ()
        return Explanation(ctx, choice, [("x", step) for step in steps], [])
    prepared, names = preparation(ctx, choice), {i: param.name for i, param, _ in ctx.slots()}
    # One tensor passed twice is not known here, so each argument is counted.
    groups = [(names[slot], steps) for slot, steps in prepared.inputs.items()]
    groups += [(f"{names[slot]}, written back", s) for slot, s in prepared.write_backs.items()]
    groups += [("out", steps) for steps in prepared.outputs]
    transforms = [(name, step) for name, steps in groups for step in steps if step.kind != "view"]
    calls: list[KernelContext] = []
    if choice.function:
        with tracing(lambda call, *_: calls.append(call)):
            trace_function(ctx, choice.function)
    return Explanation(ctx, choice, transforms, [explain_context(call) for call in calls])
