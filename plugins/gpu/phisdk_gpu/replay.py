"""A region of a compiled program as one CUDA graph.

A graph holds addresses. Tensors that stay put from call to call, such as weights and caches, are
used where they lie. Those seen to move are staged through buffers that belong to the graph.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import torch

from phisdk.plugin import (
    KernelContext,
    Launch,
    Program,
    Tensor,
    default_launch,
    errors,
    fork_safe_lock,
)
from phisdk.triton.library.products import convolution_may_use_tf32
from phisdk.triton.native import BOUND
from phisdk_gpu.capture import capture
from phisdk_kernels import precompile, tf32_allowed

LEAST_LAUNCHES = 4
FIRST_CAPTURE = 3
"""Calls without a fitting graph before one is captured. It doubles, so captures stay rare."""
_BYTES_PER_LAUNCH = 2**21
"""About what a GPU copies in the time that the host takes over one launch."""


def compile_region(ctx: KernelContext, program: Program) -> Launch | None:
    """Declines while observers watch, since they should see each kernel."""
    if ctx.attrs["observed"] or ctx.device.machine.interpreted:
        return None
    run = default_launch(program)
    nodes = [node for node in program.nodes if node.ctx.op.initializes]
    bound = [BOUND[node.ctx] for node in nodes if node.ctx in BOUND]
    precompile(plan for plan, _ in bound)
    wanted = ctx.device.has_graphs and os.environ.get("PHISDK_GPU_GRAPHS", "").strip() != "0"
    uploads = any(node.name == "adamw_" for node in nodes)  # a capture allows no copy from the host
    if not wanted or uploads or len(nodes) < LEAST_LAUNCHES:
        return None
    return _Region(ctx, run, len(nodes), can_fault=any(faults for _, faults in bound))


def _flat(tensor: Tensor) -> Any:
    """torch cannot copy into a view whose elements repeat."""
    meta = tensor.meta
    return tensor.array.as_strided((meta.span,), (1,)) if meta.repeats_elements else tensor.array


class _Recording:
    """Positions count a launch's outputs, then its inputs."""

    graph: Any

    def __init__(
        self, ctx: KernelContext, setting: Any, addresses: Sequence[int], moving: set[int]
    ) -> None:
        metas, count = (*ctx.outputs, *ctx.inputs), len(ctx.outputs)
        self.setting = setting
        self.fixed = [at for at in range(len(metas)) if at not in moving]
        self.addresses = [addresses[at] for at in self.fixed]
        self.staged = {at: Tensor.allocate(metas[at], ctx.runtime) for at in moving}
        self.read = [(at, _flat(own)) for at, own in self.staged.items() if at >= count]
        written = {*range(count), *(count + slot for slot in ctx.mutated)}
        self.written = [(at, own.array) for at, own in self.staged.items() if at in written]

    def fits(self, setting: Any, addresses: Sequence[int]) -> bool:
        return setting == self.setting and [addresses[at] for at in self.fixed] == self.addresses

    def around(self, work: Any, tensors: Sequence[Tensor]) -> None:
        with torch.inference_mode():  # under which any tensor may be written
            for at, own in self.read:
                own.copy_(_flat(tensors[at]))
            work()
            for at, own in self.written:
                tensors[at].array.copy_(own)


class _Region:
    def __init__(self, ctx: KernelContext, run: Launch, launches: int, *, can_fault: bool) -> None:
        self.ctx, self.run, self.launches = ctx, run, launches
        self.index = ctx.device.machine.index
        self.late = ctx.runtime.late_errors if can_fault else None
        self.lock = fork_safe_lock()
        self.recording: _Recording | None = None
        self.previous: list[int] | None = None
        self.moving: set[int] = set()
        self.misses, self.patience = 0, FIRST_CAPTURE

    def __call__(self, *tensors: Tensor) -> None:
        with self.lock, torch.cuda.device(self.index):
            if torch.cuda.is_current_stream_capturing():  # the caller makes a graph of its own
                self.run(*tensors)
                return
            stream = torch.cuda.current_stream(self.index).cuda_stream
            setting = stream, tf32_allowed(), convolution_may_use_tf32()
            addresses = [tensor.array.data_ptr() for tensor in tensors]
            if self.recording and self.recording.fits(setting, addresses):
                self.previous = self.previous and addresses
                self.recording.around(self.recording.graph.replay, tensors)
                if self.late:
                    self.late.armed = True
            elif self._is_time_to_capture(addresses):
                self._record(_Recording(self.ctx, setting, addresses, self.moving), tensors)
            else:
                self.run(*tensors)

    def _is_time_to_capture(self, addresses: list[int]) -> bool:
        """A capture shifts the allocator once, so the first miss after it proves no movement."""
        pairs = enumerate(zip(self.previous or addresses, addresses, strict=True))
        self.moving |= {at for at, (old, new) in pairs if old != new}
        self.previous, self.misses = addresses, self.misses + 1
        if self.misses < self.patience:
            return False
        self.previous, self.misses, self.patience = None, 0, 2 * self.patience
        metas = (*self.ctx.outputs, *self.ctx.inputs)
        staged = sum(metas[at].span * metas[at].dtype.itemsize for at in self.moving)
        return len(self.moving) + staged // _BYTES_PER_LAUNCH < self.launches

    def _record(self, recording: _Recording, tensors: Sequence[Tensor]) -> None:
        own = [recording.staged.get(at, tensor) for at, tensor in enumerate(tensors)]
        self.recording = None
        # This does the call's work, and loads the very binaries that the capture will launch.
        recording.around(lambda: self.run(*own), tensors)
        with contextlib.suppress(errors.OutOfMemoryError):  # a graph's memory is extra
            recording.graph = capture(self.index, recording.setting[0], lambda: self.run(*own))
            self.recording = recording
