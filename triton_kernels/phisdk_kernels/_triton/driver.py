"""A Triton driver with no GPU behind it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from triton.backends.compiler import GPUTarget
from triton.compiler import compiler
from triton.runtime import driver

from .compiler import Target
from .interpreter import interpret

_THREADS_PER_PROGRAM = 1024


class Launch(NamedTuple):
    name: str
    grid: tuple[int, ...]
    device: int
    stream: int
    arguments: tuple[Any, ...]  # in the kernel's order, with addresses for pointers
    divisors: dict[tuple[int, ...], int]  # what the compiler was promised, by argument path


class StandInDriver:
    """Records launches. With `execute` it also interprets them, so buffers must be host memory."""

    def __init__(self, target: Target, shared_bytes: int, *, execute: bool) -> None:
        self.launches: list[Launch] = []
        self.capturing: dict[int, list[Callable[[], None]]] = {}  # these streams defer their work
        self.device = 0
        self.stream = 0
        self.utils = self
        self._target = GPUTarget(*target)
        self._shared_bytes = shared_bytes
        self._execute = execute

    def get_current_device(self) -> int:
        return self.device

    @contextlib.contextmanager
    def on_device(self, device: int) -> Iterator[None]:
        previous, self.device = self.device, device
        try:
            yield
        finally:
            self.device = previous

    def get_current_stream(self, device: int) -> int:
        return self.stream

    def get_current_target(self) -> Any:
        return self._target

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": self._shared_bytes}

    def load_binary(self, name: str, binary: bytes, shared: int, device: int) -> tuple[Any, ...]:
        # With no module there is nothing for Triton to unload. The function names its device.
        return None, device, 0, 0, _THREADS_PER_PROGRAM

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        name, kinds = metadata.name, tuple(source.signature.values())
        divisors = {path: hints[0][1] for path, hints in source.attrs.items() if hints}

        def launch(x: int, y: int, z: int, stream: int, loaded_on: int, *rest: Any) -> None:
            arguments = rest[4:]
            if len(arguments) != len(kinds):
                raise TypeError(f"{name} takes {len(kinds)} arguments, not {len(arguments)}")
            if loaded_on != self.device:
                raise RuntimeError(f"{name} was loaded on device {loaded_on}, not {self.device}")
            self.launches.append(Launch(name, (x, y, z), self.device, stream, arguments, divisors))
            work = functools.partial(interpret, source.fn, kinds, (x, y, z), arguments)
            if stream in self.capturing:
                self.capturing[stream].append(work)
            elif self._execute:
                work()

        return launch

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        previous = driver._active
        driver.set_active(self)
        compiler.max_shared_mem.cache_clear()
        try:
            yield
        finally:
            driver.set_active(previous)
            compiler.max_shared_mem.cache_clear()
