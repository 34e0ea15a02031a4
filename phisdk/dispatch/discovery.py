"""Finding backends through entry points. Each plugin loads alone, and only when needed."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import pluggy

from phisdk.core.errors import PluginError, UnavailableError
from phisdk.core.locks import fork_safe_lock
from phisdk.core.place import Place
from phisdk.core.runtime import Runtime
from phisdk.dispatch.backend import Backend, cause
from phisdk.dispatch.plan_cache import forget_plans

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "phisdk"
hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)


class Hooks:
    @hookspec
    def phisdk_backends(self) -> Iterable[Backend]:
        """Return the plugin's backends. Keep it cheap: devices open later."""
        raise NotImplementedError


_BACKENDS: dict[str, Backend] = {}
_FAILURES: dict[str, PluginError] = {}
_LOCK = fork_safe_lock()


@cache
def _unloaded() -> list[EntryPoint]:
    from importlib.metadata import entry_points  # A third of NumPy's time to import.

    return sorted(entry_points(group=GROUP), key=lambda entry: entry.name)


def _load(entry: EntryPoint) -> None:
    _unloaded().remove(entry)
    source = f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.value
    try:
        backends = _ask(entry.load())
    except (Exception, SystemExit) as error:
        _fail(entry.name, f"plugin {entry.name!r} ({source}) failed to load", error)
        return
    except BaseException:
        _unloaded().append(entry)
        raise
    for backend in backends:
        backend.distribution = source
        try:
            _add(backend)
        except PluginError as error:
            name = backend.name if backend.name not in _BACKENDS else f"{backend.name} ({source})"
            _fail(name, f"backend {backend.name!r} of plugin {entry.name!r} ({source})", error)


def _ask(plugin: Any) -> list[Backend]:
    manager = pluggy.PluginManager(GROUP)
    manager.add_hookspecs(Hooks)
    manager.register(plugin)
    manager.check_pending()
    backends = [backend for answer in manager.hook.phisdk_backends() for backend in answer]
    if not backends or not all(isinstance(backend, Backend) for backend in backends):
        raise PluginError("it needs a @hookimpl phisdk_backends() that returns a list of Backend")
    return backends


def _fail(name: str, what: str, error: BaseException) -> None:
    _FAILURES[name] = PluginError(f"{what}: {cause(error)}")
    _FAILURES[name].__cause__ = error


def _add(backend: Backend) -> None:
    backend.validate()
    holder = _BACKENDS.setdefault(backend.name, backend)
    if holder is not backend:
        raise PluginError(f"the name {backend.name!r} is taken by {holder.distribution or holder}")


def _search(name: str | None) -> None:
    """Load plugins until `name` is known, likeliest first; for None, load them all."""
    if os.environ.get("PHISDK_PLACE", "").strip() and find_spec("torch"):
        import_module("torch")  # It opens devices, which must not happen inside a plugin's import.
    with _LOCK:
        while _unloaded() and name not in _BACKENDS:
            likely = [e for e in _unloaded() if e.name == name]
            likely += [e for e in _unloaded() if name and name.startswith(e.name)]
            _load((likely or _unloaded())[0])


def register_backend(backend: Backend) -> Backend:
    """Add a backend without an entry point, as in a test or a notebook."""
    with _LOCK:
        if backend.name not in _BACKENDS and any(e.name == backend.name for e in _unloaded()):
            _search(backend.name)
        try:
            _add(backend)
        except PluginError as error:
            raise PluginError(f"backend {backend.name!r}: {error}") from None
    return backend


def unregister_backend(name: str) -> None:
    with _LOCK:
        _BACKENDS.pop(name, None)
        forget_plans()


def backends() -> dict[str, Backend | PluginError]:
    """Every backend by name, and the error of each plugin that failed to load."""
    _search(None)
    found: dict[str, Backend | PluginError] = {**_FAILURES, **_BACKENDS}
    return dict(sorted(found.items()))


def get_backend(name: str | Place) -> Backend:
    name = name.backend if isinstance(name, Place) else Place(name).backend
    if name not in _BACKENDS:
        _search(name)
    if backend := _BACKENDS.get(name):
        return backend
    if failure := _FAILURES.get(name):
        raise PluginError(*failure.args) from failure.__cause__
    failures = "".join(f"; {failure}" for failure in _FAILURES.values())
    raise UnavailableError(
        f"there is no backend named {name!r}; there are {', '.join(sorted(_BACKENDS))}{failures}"
    )


def get_runtime(place: str | Place) -> Runtime:
    place = Place(place)
    return get_backend(place).runtime(place.index)


def host_runtime() -> Runtime | None:
    """A device that compiles kernels and runs them on the host's own memory, if there is one."""
    for backend in backends().values():
        if isinstance(backend, Backend) and backend.device.shares_host_memory():
            with contextlib.suppress(UnavailableError):
                runtime = backend.runtime(0)
                if backend.kernel_compiler:
                    return runtime
    return None
