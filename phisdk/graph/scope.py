"""Named variables, and the transformed weights that are kept beside them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

from phisdk.core.derived import DERIVED
from phisdk.core.errors import OutOfRangeError
from phisdk.core.tensor import Tensor
from phisdk.dispatch.config import MODE
from phisdk.dispatch.tracing import TRACER

MISSING = object()


class UnknownVariableError(OutOfRangeError, KeyError):
    """No scope on the way to the root has a variable of that name."""


class Scope(MutableMapping[str, Any]):
    """Variables by name. A look-up that misses goes on to the parent; a write stays here."""

    def __init__(self, variables: Any = (), parent: Scope | None = None) -> None:
        self._variables: dict[str, Any] = dict(variables)
        self.parent = parent

    def child(self, variables: Any = ()) -> Scope:
        return Scope(variables, self)

    def stored(self, name: str) -> Any:
        """The variable itself, even while a program is being recorded."""
        if name in self._variables:
            return self._variables[name]
        if self.parent is None:
            raise UnknownVariableError(f"there is no variable named {name!r}")
        return self.parent.stored(name)

    def owner(self, name: str) -> Scope | None:
        """The nearest scope that holds `name`."""
        return next((scope for scope in self.lineage() if name in scope._variables), None)

    def lineage(self) -> Iterator[Scope]:
        """This scope, then its ancestors."""
        yield self
        if self.parent is not None:
            yield from self.parent.lineage()

    def __getitem__(self, name: str) -> Any:
        if recorder := _recorder():
            return recorder.look_up(self, name)
        return self.stored(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if recorder := _recorder():
            recorder.check_assignment(self, name)
        self._variables[name] = value

    def __delitem__(self, name: str) -> None:
        if recorder := _recorder():
            recorder.check_assignment(self, name)
        del self._variables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self._variables, *(self.parent or ())]))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"Scope({list(self._variables)}, parent={self.parent!r})"


def _recorder() -> Any:
    """The tracer, if it is recording a program."""
    tracer = TRACER.get() if MODE.get().tracing else None
    return tracer if hasattr(tracer, "look_up") else None


class Lookup(NamedTuple):
    """What a scope gave a function that was being recorded."""

    scope: Scope
    name: str
    value: Any
    """`MISSING` if there was no such variable."""

    def holds(self) -> bool:
        found = self.scope.stored(self.name) if self.scope.owner(self.name) is not None else MISSING
        if type(found) is type(self.value) and isinstance(found, (int, float, complex, str)):
            return repr(found) == repr(self.value)
        return found is self.value


class Recipe(NamedTuple):
    """How to make a transformed weight. Equal keys share one result among programs."""

    sources: tuple[str, ...]
    key: Hashable
    make: Callable[..., Tensor]


class TransferScope(Scope):
    """One run's transformed weights. Each is an earlier run's, unless a source was written to."""

    def __init__(self, parent: Scope, recipes: Mapping[str, Recipe]) -> None:
        super().__init__((), parent)
        self._recipes = recipes

    def stored(self, name: str) -> Any:
        if name in self._recipes and name not in self._variables:
            self._variables[name] = self._transformed(self._recipes[name])
        return super().stored(name)

    def _transformed(self, recipe: Recipe) -> Tensor:
        first, *others = sources = [self.stored(source) for source in recipe.sources]
        if any(other.storage.shared for other in others):
            return recipe.make(*sources)
        references = tuple([(weakref.ref(x.storage), x.offset) for x in others])

        def is_stale(how: Any) -> bool:
            return how[0] is recipe.key and (
                how[1] == references or any(storage() is None for storage, _ in how[1])
            )

        def make(_: Tensor) -> Tensor:
            # The cache watches only the first source, so drop what the others gave before.
            earlier = list(first.storage.derived or ())
            DERIVED.forget({key for key in earlier if is_stale(key[-1])})
            return recipe.make(*sources)

        how = recipe.key, references, *[x.storage.version for x in others]
        return DERIVED.get(first, how, make)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self._recipes, *super().__iter__()]))
