"""The CPU reference's kernels, queued to run on the simulator's memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import phisdk_cpu
from phisdk.plugin import Backend, Kernel, KernelContext, Launch, Tensor


def queued(build: Callable[[KernelContext], Launch], ctx: KernelContext) -> Launch:
    run, device, name = build(ctx), ctx.device, ctx.op.name
    view = device.view

    def launch(*data: Any) -> None:
        device.launch(name, run, *[view(x) if x.__class__ is Tensor else x for x in data])

    return launch


def mirror(kernel: Kernel, backend: Backend) -> None:
    dtypes = tuple(dtype for dtype in kernel.dtypes if dtype in backend.dtypes)
    build = partial(queued, kernel.build)
    backend.add(replace(kernel, backend=backend.name, dtypes=dtypes, build=build))


def mirror_cpu(backend: Backend) -> None:
    for kernel in phisdk_cpu.backend.all_kernels():
        mirror(kernel, backend)
