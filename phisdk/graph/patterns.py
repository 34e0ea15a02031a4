"""Finding an op's plain form in a program, for plugins' fused ops and for our own.

A match is found by op names alone. It is then proved: the plain form is recorded on the tensors
that were found, and each of its calls must equal the program's.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from phisdk.core.dtype import DataType
from phisdk.core.errors import PluginError
from phisdk.core.meta import TensorMeta
from phisdk.core.place import CPU
from phisdk.core.shapes import Shape, broadcast_strides, collapse
from phisdk.dispatch.entry import OpFunction, composite
from phisdk.dispatch.op import OPS, Op, find_op
from phisdk.dispatch.params import Param, Role
from phisdk.dispatch.plan_cache import forget_plans
from phisdk.dispatch.samples import Data, Sample
from phisdk.graph.indexing import shows_all
from phisdk.graph.matching import Matcher, either_way, is_number, recorded
from phisdk.graph.program import Node, Program, Value

_F = TypeVar("_F", bound=Callable[..., Any])

PLUGIN_PATTERNS: list[Pattern] = []


class _Match(NamedTuple):
    arguments: dict[int, Any]
    """By position among the plain form's parameters."""
    calls: dict[int, tuple[Node, tuple[Any, ...]]]
    """For each call of the plain form, the program's node and its inputs in the same order."""


@dataclass(eq=False)
class Pattern:
    """`replacement(*arguments)`, which calls `op`, computes what `plain(*arguments)` does.

    `sample` gives arguments on which to record `plain`. Tensors and floats are then taken from the
    program, and all others must be as in the sample.
    """

    op: Op
    plain: Callable[..., Any]
    replacement: Callable[..., Any]
    sample: Sample
    needs_own_kernel: bool = True
    """False if a kernel for any formula is reason enough to replace it."""
    _markers: dict[float, int] = field(default_factory=dict, init=False)

    @cached_property
    def _defaults(self) -> list[Any]:
        signature = inspect.signature(self.plain)
        bound = signature.bind(*self.sample.args, **self.sample.kwargs)
        bound.apply_defaults()
        params = map(Param.parse, signature.parameters.values())
        return [_described(p, x) for p, x in zip(params, bound.arguments.values(), strict=True)]

    @cached_property
    def outline(self) -> Program:
        """The plain form on the sample, with each float nudged so that its uses can be told."""
        arguments = list(self._defaults)
        for at, value in enumerate(arguments):
            if type(value) is float and math.isfinite(value):
                arguments[at] = value + (abs(value) or 1) * (at + 1) * 2.0**-30
                self._markers[arguments[at]] = at
        program = recorded(self.plain, tuple(arguments))
        if not program or not program.nodes or program.updated():
            raise PluginError(
                f"the plain form of {self.op} must take its samples, compute one tensor with ops "
                "and write to none"
            )
        if program.outputs[0].buffer is not program.nodes[-1].outputs[0].buffer:
            raise PluginError(f"the plain form of {self.op} must return what it computes last")
        return program

    def __call__(self, matcher: Matcher, root: Node) -> list[Node] | None:
        """The nodes that replace `root`, if it ends this pattern."""
        if self.needs_own_kernel and not matcher.has_kernel(root, self.op.name):
            return None
        for match in self._calls(matcher, len(self.outline) - 1, root, _Match({}, {})):
            found = [match.arguments.get(at, x) for at, x in enumerate(self._defaults)]
            if any(isinstance(x, TensorMeta) for x in found):
                continue
            for arguments in (found, list(map(_as_matrix, found))):
                if result := self._proved(matcher, match, arguments):
                    last = Node(root.ctx, root.inputs, (result,), root.source)
                    return matcher.replacement(
                        last, self.replacement, *arguments, needs=self.op.name
                    )
        return None

    def _calls(self, matcher: Matcher, at: int, node: Node, match: _Match) -> Iterator[_Match]:
        if at in match.calls:
            yield from [match] if match.calls[at][0] is node else ()
            return
        call = self.outline.nodes[at]
        alike = call.name == node.name and len(call.inputs) == len(node.inputs)
        if not (alike and matcher.can_replace(node)):
            return
        numbers = {
            self._markers[x]: node.ctx.attrs[name]
            for name, x in call.ctx.attrs.items()
            if type(x) is float and x in self._markers
        }
        swapped = list(either_way(node))[1:] if node.name in ("add", "mul") else []
        for inputs in (node.inputs, *((*pair, *node.inputs[2:]) for pair in swapped)):
            extended = _Match(numbers | match.arguments, match.calls | {at: (node, inputs)})
            yield from self._inputs(matcher, list(zip(call.inputs, inputs, strict=True)), extended)

    def _inputs(self, matcher: Matcher, pairs: list[Any], match: _Match) -> Iterator[_Match]:
        if not pairs:
            yield match
            return
        formal, actual = pairs[0]
        for extended in self._input(matcher, formal, actual, match):
            yield from self._inputs(matcher, pairs[1:], extended)

    def _input(self, matcher: Matcher, formal: Any, actual: Any, match: _Match) -> Iterator[_Match]:
        if (type(formal) is Value) != (type(actual) is Value):
            return
        found = {}
        if type(formal) is Value:
            for at, call in enumerate(self.outline.nodes):
                if any(made.buffer is formal.buffer for made in call.made):
                    if actual.buffer in matcher.makers and actual.buffer not in matcher.updated:
                        yield from self._calls(matcher, at, matcher.makers[actual.buffer][0], match)
                    return
            for name, whole in self.outline.inputs.items():
                if whole.buffer is formal.buffer and (argument := _undone(formal, whole, actual)):
                    found[int(name.removeprefix("#"))] = argument
        elif is_number(actual) and formal in self._markers:
            found[self._markers[formal]] = actual
        yield match._replace(arguments=found | match.arguments)

    def _proved(self, matcher: Matcher, match: _Match, arguments: list[Any]) -> Value | None:
        """The program's value that the plain form gives for `arguments`, if it does."""
        program = recorded(self.plain, tuple(x.meta if type(x) is Value else x for x in arguments))
        tensors = [x for x in arguments if type(x) is Value]
        if not program or len(program) != len(match.calls) or len(program.inputs) != len(tensors):
            return None
        pairs = zip(program.inputs.values(), tensors, strict=True)
        homes = {formal.buffer: (actual.buffer, actual.start) for formal, actual in pairs}

        def placed(x: Any) -> Any:
            return x.moved(*homes[x.buffer]) if type(x) is Value else x

        for at, call in enumerate(program.nodes):
            node, inputs = match.calls[at]
            if call.name != node.name or not call.made:
                return None
            homes |= {x.buffer: (y.buffer, 0) for x, y in zip(call.made, node.made, strict=True)}
            mine = _description(call, [*map(placed, call.inputs)], [*map(placed, call.outputs)])
            if mine != _description(node, inputs, node.outputs):
                return None
        # A result that is also read elsewhere would be computed twice, or not at all.
        nodes, result = {node for node, _ in match.calls.values()}, placed(program.outputs[0])
        for value in (x for node in nodes for x in node.made if x.buffer is not result.buffer):
            readers = sum(any(x.buffer is value.buffer for x in node.reads) for node in nodes)
            if matcher.uses[value.buffer] > readers:
                return None
        return result if shows_all(result, match.calls[len(program) - 1][0].outputs[0]) else None


def _described(param: Param, value: Any) -> Any:
    if param.role in (Role.TENSOR, Role.OPERAND) and isinstance(value, (tuple, Data)):
        data = Data(value) if isinstance(value, tuple) else value
        return TensorMeta(CPU, data.dtype or DataType.float32, data.shape)
    return value


def _undone(view: Value, whole: Value, actual: Value) -> Value | None:
    """The tensor of which `actual` is the same transpose as `view` is of `whole`."""
    if view == whole:
        return actual
    dims = [list(zip(x.meta.shape, x.meta.strides, strict=True)) for x in (view, whole)]
    lead = actual.meta.ndim - view.meta.ndim
    if lead < 0 or sorted(dims[0]) != sorted(dims[1]) or len(set(dims[0])) < len(dims[0]):
        return None
    order = [*range(lead), *(lead + dims[0].index(dim) for dim in dims[1])]
    shape, strides = (tuple(x[d] for d in order) for x in (actual.meta.shape, actual.meta.strides))
    return actual.seen_as(actual.meta.view(shape, strides))


def _as_matrix(x: Any) -> Any:
    """PyTorch flattens a linear layer's input to rows, but not what is added to its result."""
    if type(x) is not Value or x.meta.ndim < 3 or not x.meta.is_contiguous:
        return x
    return x.seen_as(x.meta.view((math.prod(x.meta.shape[:-1]), x.meta.shape[-1])))


def _description(node: Node, inputs: Sequence[Any], outputs: Sequence[Value]) -> Any:
    """Equal for calls that leave the same in memory. A pointwise call may be in any shape."""
    ctx = node.ctx

    def addresses(x: Value) -> tuple[Shape, list[Shape]]:
        if not ctx.op.pointwise:
            return x.meta.shape, collapse(x.meta.shape, x.meta.strides)[1]
        shape = outputs[0].meta.shape
        return collapse(shape, broadcast_strides(x.meta.shape, x.meta.strides, shape))

    def described(x: Any) -> Any:
        if type(x) is Value:
            return x.buffer, x.offset, x.meta.dtype, addresses(x)
        return (x, math.copysign(1, x)) if is_number(x) else x

    reflected = ctx.op.resolved if ctx.op.pointwise else ()
    attrs = {name: x for name, x in ctx.attrs.items() if name not in reflected}
    return ctx.dtype, attrs, [described(x) for x in (*inputs, *outputs)]


def fused_op(*, samples: Sequence[Sample]) -> Callable[[Callable[..., Any]], OpFunction]:
    """Declare an op by its plain form, a function of `ops` that returns one tensor.

    A backend registers a kernel for it like any other. Compiled programs on that backend then run
    the kernel wherever they hold the plain form. The kit tests it on `samples`.
    """

    def declare(plain: Callable[..., Any]) -> OpFunction:
        name = plain.__name__
        if name in OPS:
            raise PluginError(f"there is already an op named {name}")
        if not samples:
            raise PluginError(f"{name} needs at least one sample")
        _spell_annotations(plain)
        function = composite(samples=samples)(plain)
        try:
            plain_form_of(function)(plain)
        except BaseException:
            del OPS[name]
            raise
        return function

    return declare


def plain_form_of(op: Any) -> Callable[[_F], _F]:
    """Register another way in which models spell a `fused_op`. It takes the op's arguments."""
    declared = find_op(op)

    def register(plain: _F) -> _F:
        _spell_annotations(plain)
        if list(inspect.signature(plain).parameters) != [param.name for param in declared.params]:
            raise PluginError(f"{plain.__name__} must have the parameters of {declared}")
        patterns = [Pattern(declared, plain, declared.function, x) for x in declared.samples]
        distinct = {_outline_key(pattern): pattern for pattern in patterns}
        PLUGIN_PATTERNS.extend(distinct.values())
        PLUGIN_PATTERNS.sort(key=lambda pattern: -len(pattern.outline))
        forget_plans()
        return plain

    return register


def _outline_key(pattern: Pattern) -> str:
    """Samples that differ only in their tensors' sizes find the same matches."""
    options = [x.ndim if isinstance(x, TensorMeta) else x for x in pattern._defaults]
    return repr(([node.name for node in pattern.outline.nodes], options))


_PARAMETER_TYPES = ("Tensor", "Tensor | None", "float", "int", "bool", "str")


def _spell_annotations(plain: Callable[..., Any]) -> None:
    """Declarations are read from annotations as text, whether or not a module postpones them."""
    for name, parameter in inspect.signature(plain).parameters.items():
        kind = parameter.annotation
        text = getattr(kind, "__name__", None) or str(kind).rpartition(".")[2]
        if text not in _PARAMETER_TYPES or parameter.kind is not parameter.POSITIONAL_OR_KEYWORD:
            raise PluginError(
                f"{plain.__name__}: {name} must be an ordinary parameter, annotated as one of "
                f"{', '.join(_PARAMETER_TYPES)}"
            )
        plain.__annotations__[name] = text
