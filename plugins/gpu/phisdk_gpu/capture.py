"""Recording launches as a CUDA graph. Nothing else calls torch's graph interface."""

from __future__ import annotations

import gc
from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakSet

import torch

from phisdk.plugin import fork_safe_lock

_CAPTURING = fork_safe_lock()


@cache
def _workshop(device: int, stream: int) -> tuple[Any, WeakSet[Any]]:
    """A stream to record on, and the live graphs that replay on `stream`.

    Those never overlap and keep nothing between replays, so they can share their memory.
    """
    return torch.cuda.Stream(device), WeakSet()


def capture(device: int, stream: int, work: Callable[[], None]) -> Any:
    """A graph of the launches that `work` makes on the current device, none of which run."""
    # The generator state that a capture sets up must stay writable outside inference mode.
    with _CAPTURING, torch.inference_mode(False):
        side, siblings = _workshop(device, stream)
        graph, sibling = torch.cuda.CUDAGraph(), next(iter(siblings), None)
        collects = gc.isenabled()
        gc.disable()  # freeing another graph, or unloading a kernel, would spoil the capture
        try:
            with torch.cuda.stream(side):
                graph.capture_begin(sibling and sibling.pool(), capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
        finally:
            if collects:
                gc.enable()
        siblings.add(graph)
    return graph
