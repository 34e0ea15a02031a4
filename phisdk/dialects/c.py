"""A device with a compiler for a language like C."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from phisdk.codegen.render.c_syntax import CSyntax
from phisdk.codegen.target import Target
from phisdk.core.device import ArrayDevice
from phisdk.core.errors import PluginError
from phisdk.dispatch.backend import Backend

CTarget = Target


@dataclass(frozen=True)
class CDialect:
    """Gives a backend every generated kernel, the written ones, and its users' Triton kernels.

    `compile(device, source)` returns a binary, which is cached on disk. `load(device, binary)`
    returns `run(items, arguments, *handles)`, which queues `items` work items: `arguments` is the
    bytes of the struct `a`, and each handle is one of the kernel's buffers.
    """

    compile: Callable[[Any, str], bytes]
    load: Callable[[Any, bytes], Callable[..., Any]]
    target: Callable[[Any], Target] = lambda device: Target()
    syntax: CSyntax = field(default_factory=CSyntax)

    def register(self, backend: Backend) -> None:
        # The compiler takes longer to import than the rest of the SDK.
        from phisdk.dialects.c_kernels import register

        if issubclass(backend.device, ArrayDevice):
            raise PluginError(
                "a CDialect passes handles to its kernels, so it needs a plain Device"
            )
        register(self, backend)
