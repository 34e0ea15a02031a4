"""Making our backend and driver known to Triton."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import triton.backends
from triton.runtime import Autotuner, JITFunction, driver

from phisdk.triton.backend import register_backend
from phisdk.triton.driver import LOADED, PhiDriver
from phisdk.triton.routing import ROUTING, routed

DRIVER = PhiDriver()


def install() -> None:
    register_backend()
    current = driver._active
    if current is DRIVER or isinstance(current, _Router):
        return
    if current is None and not any(x.driver.is_active() for x in triton.backends.backends.values()):
        driver.set_active(DRIVER)
    else:
        driver.set_active(_Router(driver.active))
        _route_launches()


class _Router:
    """The GPU's driver, except during a launch on phi tensors."""

    def __init__(self, native: Any) -> None:
        self._native = native

    def __getattr__(self, name: str) -> Any:
        if ROUTING.is_ours:
            return getattr(DRIVER, name)
        return _Utilities(self._native.utils) if name == "utils" else getattr(self._native, name)


class _Utilities:
    """Triton unloads a kernel whenever it is collected, through whichever driver is active."""

    def __init__(self, native: Any) -> None:
        self._native = native

    def __getattr__(self, name: str) -> Any:
        return getattr(self._native, name)

    def unload_module(self, module: Any) -> None:
        if module is not LOADED:
            self._native.unload_module(module)


@functools.cache
def _route_launches() -> None:
    """Triton asks for the driver before it looks at a launch's arguments."""

    def routing(run: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run)
        def route(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            if not DRIVER.tensors.any_on_device((*args, *kwargs.values())):
                return run(kernel, *args, **kwargs)
            with routed(True):
                return run(kernel, *args, **kwargs)

        return route

    JITFunction.run, Autotuner.run = routing(JITFunction.run), routing(Autotuner.run)
