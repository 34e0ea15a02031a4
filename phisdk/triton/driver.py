"""Triton's driver for all of phisdk's devices. A launch goes to where its tensors are."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch
import triton.testing
from triton.backends.driver import DriverBase

from phisdk.core.runtime import open_runtimes
from phisdk.triton.arguments import Tensors
from phisdk.triton.backend import TARGET
from phisdk.triton.launcher import Launcher

DEVICE = -1
"""Triton keeps a kernel's binaries by device, and no GPU has this number."""
LOADED = object()
"""Stands for a module: Triton loads a kernel again for as long as it has none."""


class _Event:
    """For `triton.testing.do_bench`."""

    def __init__(self, enable_timing: bool = True) -> None:
        self.seconds = 0.0

    def record(self) -> None:
        PhiDriver.synchronize()
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: _Event) -> float:
        return 1000 * (end.seconds - self.seconds)


class PhiDriver(DriverBase):
    Event = _Event

    def __init__(self) -> None:
        self.utils = self
        self.tensors = Tensors()

    @classmethod
    def is_active(cls) -> bool:
        return True

    def launcher_cls(self, source: Any, metadata: Any) -> Launcher:
        return Launcher(source, metadata, self.tensors)

    def load_binary(self, name: str, ttir: bytes, shared: int, device: int) -> tuple[Any, ...]:
        """The module, the function, the registers, the spills, and the most threads."""
        return LOADED, ttir.decode(), 0, 0, 1 << 20

    def unload_module(self, module: Any) -> None:
        """The launcher holds the code."""

    def get_current_target(self) -> Any:
        return TARGET

    def get_current_device(self) -> int:
        return DEVICE

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return self.tensors.current_device()

    def get_device_properties(self, device: int) -> dict[str, int]:
        cores = torch.get_num_threads()
        return {"max_shared_mem": 1 << 30, "multiprocessor_count": cores, "warpSize": 32}

    def map_python_to_cpp_type(self, kind: str) -> str:
        raise NotImplementedError("phisdk's launcher is not written in C++")

    # Timing, for the autotuner

    def get_benchmarker(self) -> Callable[..., Any]:
        return triton.testing.do_bench

    def get_device_interface(self) -> PhiDriver:
        return self

    @staticmethod
    def synchronize() -> None:
        for runtime in open_runtimes():
            runtime.synchronize()

    def get_empty_cache_for_benchmark(self) -> None:
        return None

    def clear_cache(self, cache: None) -> None:
        """A kernel is timed with warm caches."""
