"""What an overload's schema says, in the form that the glue needs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from phisdk.torch import _private
from phisdk.torch._private import Overload

# Batch norm updates these although its older schemas do not say so.
_UNDECLARED_WRITES = dict.fromkeys(
    ["aten::native_batch_norm", "aten::batch_norm_update_stats"], ("running_mean", "running_var")
)
FACTORY_OPTIONS = ("dtype", "layout", "device", "pin_memory")


class Argument(NamedTuple):
    name: str
    type: str
    """Such as "Tensor", "Optional[Tensor]" or "List[int]"."""
    keyword_only: bool
    written: bool
    is_out: bool
    optional: bool
    default: Any


class Signature:
    def __init__(self, op: Overload) -> None:
        schema = _private.schema(op)
        self.name = schema.name.replace("::", ".")
        """Such as "aten.add", whatever the overload."""
        self.base_name = schema.name.partition("::")[2]
        undeclared = _UNDECLARED_WRITES.get(schema.name, ())
        self.arguments = [
            Argument(
                a.name,
                str(a.type),
                a.kwarg_only,
                a.name in undeclared or bool(a.alias_info and a.alias_info.is_write),
                a.is_out,
                a.has_default_value(),
                a.default_value,
            )
            for a in schema.arguments
        ]
        self.by_name = {argument.name: argument for argument in self.arguments}
        self.outs = [argument.name for argument in self.arguments if argument.is_out]
        self.return_types = [str(result.type) for result in schema.returns]
        aliased = {
            min(a.alias_info.before_set): a.name for a in schema.arguments if _names_alias(a)
        }
        self.returned = [
            aliased.get(min(result.alias_info.before_set)) if _names_alias(result) else None
            for result in schema.returns
        ]
        """For each result, the argument that it is or views; None for a fresh one."""
        self.is_view = any(r.alias_info and not r.alias_info.is_write for r in schema.returns)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that were given, by name."""
        return dict(zip(self.by_name, args, strict=False), **kwargs)

    def pairs(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Iterator[tuple[Argument, Any]]:
        yield from zip(self.arguments, args, strict=False)
        yield from ((self.by_name[name], value) for name, value in kwargs.items())

    def results(self, made: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """What the overload returns: `made`, with the caller's own tensor for each one written."""
        if not any(self.returned):
            return made if self.returned else None
        given = self.bind(args, kwargs)
        if len(self.returned) == 1:
            return given[self.returned[0] or ""]
        return tuple(given[name] if name else made[i] for i, name in enumerate(self.returned))


def _names_alias(argument: Any) -> bool:
    return bool(argument.alias_info and argument.alias_info.before_set)


signature = lru_cache(4096)(Signature)


def other_forms(op: Overload) -> Iterator[tuple[str, Overload]]:
    """The "in place" and "out" overloads that compute what the functional `op` returns."""
    functional = signature(op)
    if any(functional.returned):
        return
    name, inputs = functional.base_name, _inputs(functional)
    in_place = f"__i{name[2:]}" if name.startswith("__") else f"{name}_"
    if functional.return_types == ["Tensor"]:
        for other in _private.overloads(in_place):
            if _inputs(signature(other)) == inputs:
                yield "in place", other
    is_factory = "pin_memory" in functional.by_name
    bare = [item for item in inputs if not (is_factory and item[0] in FACTORY_OPTIONS)]
    if set(functional.return_types) == {"Tensor"}:
        for other in _private.overloads(name):
            form = signature(other)
            if len(form.outs) == len(functional.return_types) and _inputs(form) == bare:
                yield "out", other


def _inputs(form: Signature) -> list[tuple[str, str, bool]]:
    """Positional names are left out, since they differ between forms."""
    kept = (argument for argument in form.arguments if not argument.is_out)
    return [(a.name if a.keyword_only else "", a.type, a.keyword_only) for a in kept]
