"""A registered kernel: its key, what it demands of each argument, and how it is bound."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Final, NamedTuple

from phisdk.core.dtype import DataType
from phisdk.core.errors import PluginError
from phisdk.core.layout import BlockedFormat, DataLayout
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.op import Op
from phisdk.dispatch.params import REQUIRED

Launch = Callable[..., Any]
"""Called as `launch(*outputs, *flat_inputs)`."""
Builder = Callable[[KernelContext], Launch]


class DeclinedError(Exception):
    """Raised by a kernel's `supports` to decline a call and say why."""


class Wildcard(enum.Enum):
    ANY = "any"


ANY: Final = Wildcard.ANY


class KernelKey(NamedTuple):
    backend: str
    layout: DataLayout
    dtype: DataType

    def __str__(self) -> str:
        return f"({self.backend}, {self.layout}, {self.dtype})"


@dataclass(frozen=True)
class Arg:
    """What a kernel needs of one argument. None follows the kernel's key; ANY takes what comes."""

    backend: str | Wildcard | None = None
    layout: DataLayout | Wildcard | None = None
    dtype: DataType | str | Wildcard | None = None
    format: BlockedFormat | None = None


@dataclass(eq=False)
class Kernel:
    name: str
    backend: str
    op: Op | None
    """None for a kernel that runs any `Formula`."""
    dtypes: tuple[DataType, ...]
    layout: DataLayout
    build: Builder
    supports: Callable[[KernelContext], Any] | None = None
    args: Mapping[str, Arg] = field(default_factory=dict)
    arg_for: Callable[[KernelContext, str], Arg | None] | None = None
    ignores: tuple[str, ...] = ()
    """Options that the kernel's function does not take, and so must be at their defaults."""
    generated: bool = False
    """From a code generator, and so outranked by any kernel written for the op."""

    @property
    def keys(self) -> list[KernelKey]:
        return [KernelKey(self.backend, self.layout, dtype) for dtype in self.dtypes]

    def definition(self, ctx: KernelContext, name: str) -> Arg:
        return (self.arg_for and self.arg_for(ctx, name)) or self.args.get(name) or _FOLLOW_KEY

    def objection(self, ctx: KernelContext) -> str:
        """Why this kernel declines a call whose dtype it has; empty if it accepts."""
        for name in self.ignores:
            if not ctx.is_default(name):
                return f"it does not take {name}"
        try:
            if self.supports and not self.supports(ctx):
                return f"{getattr(self.supports, '__name__', 'supports')} declined the call"
        except DeclinedError as declined:
            return str(declined) or "it declined the call"
        except Exception as error:
            raise ctx.runtime.failure(f"`supports` of kernel {self.name}", error)  # noqa: B904
        return ""


_FOLLOW_KEY = Arg()


def _resolved(op: Op, dense: bool) -> tuple[str, ...]:
    return op.resolved + (("dim", "keepdim") if op.rows and dense else ())


def kernel_parameters(op: Op, dense: bool = True) -> str:
    """What a kernel for `op` takes, as its `def` would list it."""
    outs = ["out"] if op.output_count == 1 else [f"out{i}" for i in range(op.output_count)]
    options = [param.name for param in op.attrs if param.name not in _resolved(op, dense)]
    inputs = [param.name for param in op.inputs]
    return ", ".join(["ctx", *outs, *inputs, *["*"] * bool(options), *options])


def _is_misordered(names: list[str], op: Op, passed: int) -> bool:
    """Whether one of the op's own names stands where another argument will be passed."""
    expected = ["out"] * op.output_count + [param.name for param in op.inputs]
    known = {*expected, *(param.name for param in op.attrs)}
    pairs = zip(names[:passed], expected, strict=False)
    return any(name != right and name in known for name, right in pairs)


def adapt(function: Callable[..., Any], op: Op, dense: bool) -> tuple[Builder, tuple[str, ...]]:
    """A builder for `function(ctx, *outputs, *inputs, **attrs)`, and the options it ignores.

    Inputs are passed by position, and outputs come first, so their names are the kernel's choice.
    """
    parameters = list(inspect.signature(function).parameters.values())
    if len(parameters) == 1:
        return partial(_bind_context, function), ()
    attrs = [param.name for param in op.attrs]
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        attrs = [p.name for p in parameters if p.name in attrs]
    positional = [p for p in parameters[1:] if p.kind <= p.POSITIONAL_OR_KEYWORD]
    taken = len([p for p in positional if p.name not in attrs]) - op.output_count
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        taken = len(op.inputs)

    resolved = _resolved(op, dense)
    ignored = [*op.inputs[max(taken, 0) :]]
    ignored += [p for p in op.attrs if p.name not in attrs and p.name not in resolved]
    unknown = [p for p in parameters if p.kind is p.KEYWORD_ONLY and p.default is REQUIRED]
    if (
        not 0 <= taken <= len(op.inputs)
        or any(p.default is REQUIRED for p in ignored)
        or any(p.name not in attrs for p in unknown)
        or _is_misordered([p.name for p in positional], op, op.output_count + taken)
    ):
        raise PluginError(
            f"kernel {function.__name__}{inspect.signature(function)} does not fit {op}: "
            f"expected ({kernel_parameters(op, dense)}), of which trailing optional ones may be "
            "left out"
        )
    return partial(_bind_arguments, function, taken, attrs), tuple(p.name for p in ignored)


def _bind_context(function: Callable[..., Any], ctx: KernelContext) -> Launch:
    count = len(ctx.outputs)
    return lambda *data: function(ctx.replace(outputs=data[:count], inputs=data[count:]))


def _bind_arguments(
    function: Callable[..., Any], taken: int, attrs: list[str], ctx: KernelContext
) -> Launch:
    bound = partial(function, ctx, **{name: ctx.attrs[name] for name in attrs})
    count = len(ctx.outputs)
    if any(param.is_list for param in ctx.op.inputs):
        return lambda *data: bound(*data[:count], *ctx.grouped(data[count:])[:taken])
    if taken < len(ctx.inputs):
        return lambda *data: bound(*data[: count + taken])
    return bound
