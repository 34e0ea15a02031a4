"""One call on a device and on the reference, with everything that must hold between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from phisdk import graph
from phisdk.core.dtype import DataType, Kind
from phisdk.core.errors import DivisionByZeroError, InvalidArgumentError, OutOfRangeError, PhiError
from phisdk.core.host import borrow
from phisdk.core.observers import Event, Observer
from phisdk.core.place import CPU, Place
from phisdk.core.runtime import HOST
from phisdk.core.tensor import Tensor
from phisdk.core.transfer import move
from phisdk.dispatch.config import config, observe
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.discovery import get_backend, get_runtime
from phisdk.dispatch.entry import clean_arguments
from phisdk.dispatch.infer import flatten, infer
from phisdk.dispatch.op import Op, find_op
from phisdk.dispatch.params import REQUIRED
from phisdk.dispatch.selection import bind, select
from phisdk.dispatch.tracing import placeholder
from phisdk.graph.summary import Launch
from phisdk.testing.given import Given, Placed
from phisdk.testing.guards import guarding, overrun, watching
from phisdk.testing.results import Mismatch
from phisdk.tools.closeness import Array, difference, scale_of, tolerance_for

Arguments = Mapping[str, Any]
REFERENCES = ("cpu", "double", "decomposition")


def mapped(value: Any, change: Callable[[Given], Any]) -> Any:
    """Arguments, or one of them, with `change` applied to each `Given` in turn."""
    if isinstance(value, Mapping):
        return {name: mapped(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [mapped(item, change) for item in value]
    return change(value) if isinstance(value, Given) else value


def givens(value: Any) -> list[Given]:
    found: list[Given] = []
    mapped(value, found.append)
    return found


def context_of(op: Op, arguments: Arguments, place: Place = CPU) -> KernelContext:
    """The call's context, without data. Raises what the call would for unfit arguments."""
    values = mapped(arguments, lambda given: placeholder(given.meta(place)))
    return infer(op, _completed(op, values, place))


def _completed(op: Op, values: Arguments, place: Place) -> dict[str, Any]:
    defaults = {p.name: p.default for p in op.params if p.default is not REQUIRED}
    complete = defaults | dict(values) | ({"place": place} if "place" in defaults else {})
    if odd := set(complete) ^ {param.name for param in op.params}:
        names = ", ".join(param.name for param in op.params)
        raise InvalidArgumentError(
            f"{op} takes {names}; missing or unknown: {', '.join(sorted(odd))}"
        )
    return clean_arguments(op, [complete[param.name] for param in op.params])


@dataclass
class Route(Observer):
    """How a call ran."""

    name: str = ""
    """One of `ROUTES`, or empty if there was nothing to compute."""
    reason: str = ""

    def __post_init__(self) -> None:
        self.kernels: dict[str, None] = {}
        self.moved_by_kernels: Counter[str] = Counter()
        self._launches = 0

    def enter(self, event: Event) -> None:
        if event.kind == "fallback":
            self.name, self.reason = "fallback", event.detail
        elif event.kind == "launch":
            self._launches += 1
            if self.name != "fallback":
                self.kernels[event.name] = None
        elif event.kind == "transfer" and self._launches:
            self.moved_by_kernels["down" if event.place is CPU else "up"] += event.nbytes
        elif event.kind == "op" and not self.name:
            routes = {"kernel": "native", "decomposition": "decomposed"}
            self.name = routes.get(select(event.context).route, "")

    def exit(self, event: Event) -> None:
        self._launches -= event.kind == "launch"


def check(
    place: str | Place,
    op: Any,
    /,
    *,
    out: Any = None,
    against: str = "cpu",
    compiled: bool = False,
    **arguments: Any,
) -> Route:
    """Call `op` on a device and on the CPU. Raise `Mismatch` unless they agree.

    Describe each tensor with a `Given`. `out` is one of its layouts, or the name of the argument
    to overwrite. `against` is "cpu", "double" (the CPU in float64) or "decomposition". With
    `compiled`, the call is a program of one op, which the backend's compiler is offered.
    """
    place, declared = Place(place), find_op(op)
    if against not in REFERENCES:
        raise InvalidArgumentError(f"against must be one of {', '.join(REFERENCES)}")
    call, route = _Call(place, declared, arguments, out), Route()
    with guarding(get_runtime(place)), config(fallback="allow"):
        problem = next(call.problems(against, compiled, route), "")
    if problem:
        others = route.kernels.keys() - {declared.name}
        error = Mismatch(problem + (f" [ran {', '.join(route.kernels)}]" if others else ""))
        error.kernels = tuple(route.kernels)
        raise error from call.error
    return route


class _Call:
    def __init__(self, place: Place, op: Op, arguments: Arguments, out: Any) -> None:
        self.place, self.op, self.arguments, self.out = place, op, arguments, out
        self.ctx = context_of(op, arguments, place)
        self.placed: dict[str, Placed] = {}
        self.error: Exception | None = None

    def problems(self, against: str, compiled: bool, route: Route) -> Iterator[str]:
        try:
            expected: dict[str, Array] | PhiError = self._expected(against)
        except (OutOfRangeError, DivisionByZeroError) as refusal:
            expected = refusal
        try:
            values, outs = self._place_arguments()
            with watching() as watched:
                returned = (self._compiled if compiled else self._eager)(values, outs, route)
            actual = _results(self.op, values, returned)
            get_runtime(self.place).synchronize()
        except Exception as error:
            self.error = error
            if not (isinstance(expected, PhiError) and isinstance(error, PhiError)):
                yield f"raised {type(error).__name__}: {error}"
            return
        if isinstance(expected, PhiError):
            yield f"raised nothing, but the reference refuses the call: {expected}"
            return
        yield from self._differences(actual, expected, route)
        fresh = [] if self.out else _outputs(self.op, returned)
        for name, placed in self.placed.items():
            if any(output.handle is placed.tensor.handle for output in fresh):
                yield f"a new output shares memory with {name}"
            if damage := placed.damage():
                yield f"{name} {damage}"
        yield from filter(None, [overrun(watched)])
        moved, made = route.moved_by_kernels, sum(value.nbytes for value in actual.values())
        if moved["down"] and moved["up"] >= max(made, 64):
            yield (
                "the kernel fetches its input and computes on the host; remove it, or decline "
                "with `supports`, so that the call counts as a fallback"
            )

    def _eager(self, values: Arguments, outs: Any, route: Route) -> Any:
        with observe(route):
            return self.op.function(**values, out=outs)

    def _compiled(self, values: Arguments, outs: Any, route: Route) -> Any:
        """Unobserved, since a compiler may decline a region while a trace is on."""
        tensors = [placed.tensor for placed in self.placed.values()]

        def function(*inputs: Tensor) -> Any:
            recorded = dict(zip(map(id, tensors), inputs, strict=True))

            def swapped(x: Any) -> Any:
                return list(map(swapped, x)) if isinstance(x, list) else recorded.get(id(x), x)

            arguments = {name: swapped(x) for name, x in values.items()}
            return self.op.function(**arguments, out=swapped(outs))

        with graph.explain() as explanation:
            returned = graph.compile(function)(*tensors)
        steps = [step for program in explanation.programs for step in program.steps]
        launches = [step for step in steps if isinstance(step, Launch)]
        route.kernels = {name: None for x in launches for name in x.parts or (x.op,)}
        compiler = get_backend(self.place).region_compiler
        if compiler and compiler.ops and {x.op for x in launches} == {"region"}:
            route.name = "native"
        return returned

    def _put(self, name: str, given: Given, written: bool) -> Tensor:
        name += "'" * sum(known.rstrip("'") == name for known in self.placed)
        self.placed[name] = Placed(given, self.place, written)
        return self.placed[name].tensor

    def _place_arguments(self) -> tuple[dict[str, Any], Any]:
        values = {}
        for name, value in self.arguments.items():
            written = name in self.op.mutates or name == self.out
            values[name] = mapped(value, lambda given: self._put(name, given, written))  # noqa: B023
        values = _completed(self.op, values, self.place)
        if self.out is None or self.out in values:
            return values, values.get(self.out)
        outs = [
            self._put("out", Given(meta.shape, 50, 100, meta.dtype, layout=self.out), True)
            for meta in self.ctx.outputs
        ]
        return values, outs[0] if len(outs) == 1 else outs

    def _expected(self, against: str) -> dict[str, Array]:
        def dense(given: Given) -> Tensor:
            array = given.array()
            if against == "double" and given.dtype.kind >= Kind.FLOAT:
                array = array.astype(np.promote_types(given.dtype.compute.numpy, np.float64))
            return borrow(array)

        op = self.op
        values = _completed(op, mapped(self.arguments, dense), CPU)
        if against == "decomposition" and op.decomposition:
            returned = bind(infer(op, values), op.decomposition)(flatten(op, values)[0])
        else:
            returned = op.function(**values)
        return _results(op, values, returned)

    def _differences(
        self, actual: dict[str, Array], expected: dict[str, Array], route: Route
    ) -> Iterator[str]:
        if not self.op.initializes:
            return
        table, ops = get_backend(self.place).tolerances, [self.op.name, *route.kernels]
        inputs = [placed.values for name, placed in self.placed.items() if name in self.arguments]
        for name, got in actual.items():
            with np.errstate(all="ignore"):
                want = expected[name].astype(got.dtype)
            if got.tobytes() != want.tobytes():
                tolerance = tolerance_for(table, ops, DataType(got.dtype))
                if found := difference(got, want, tolerance, scale_of(self.op, inputs, want)):
                    yield f"{name}: {found}"


def _outputs(op: Op, returned: Any) -> Sequence[Tensor]:
    return (returned if isinstance(returned, (tuple, list)) else [returned])[: op.output_count]


def _results(op: Op, values: Arguments, returned: Any) -> dict[str, Array]:
    found = {f"output {i}" if i else "output": x for i, x in enumerate(_outputs(op, returned))}
    for name in op.mutates:
        if isinstance(values[name], Tensor):
            found[name] = values[name]
        else:
            found |= {f"{name}[{i}]": x for i, x in enumerate(values[name] or ())}
    return {name: _fetched(tensor) for name, tensor in found.items()}


def _fetched(tensor: Tensor) -> Array:
    """The values, by a plain copy of bytes: the backend's copy kernel is itself under test."""
    return tensor.array if tensor.place is CPU else move(tensor, HOST).array
