"""What a plugin says about its C-like compiler and its devices."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from phisdk.dispatch.backend import Backend

Run = Callable[..., Any]
"""Queues a kernel, called as `run(items, arguments, *handles)`."""


@dataclass(frozen=True)
class CTarget:
    """One device, as far as generated code cares. The defaults suit a processor core."""

    toolchain: str = ""
    """Whatever a binary depends on besides its source: compiler, version, options and chip."""
    threads: int = 1
    """How many work items keep the device busy."""
    grain: int = 16384
    """The fewest elements worth a work item: thousands on a processor, 1 on a GPU."""
    vector_bytes: int = 16
    """The width of a vector register."""
    registers: int = 16
    """How many vector registers a work item may fill."""
    private_bytes: int = 128 << 10
    """How much a work item may keep in arrays of its own."""
    argument_bytes: int = 1024
    """The limit on a kernel's arguments."""


@dataclass(frozen=True)
class CSyntax:
    """Where C-like languages differ. The defaults are C99, with GCC's vector types.

    A kernel is a set of independent work items: no barrier, shared memory or atomic.
    """

    preamble: str = "#include <math.h>"
    kernel: str = (
        "void phi_kernel(long long items, const void *packed, {buffers}) {{\n"
        "Arguments a = *(const Arguments *)packed;\n"
        "for (long long item = 0; item < items; item++) {{\n{body}\n}}\n}}"
    )
    """The entry point. `{body}` needs `a`, of type `Arguments`, and the work `item`'s number."""
    function: str = "static inline"
    """What precedes a helper function."""
    memory: str = ""
    """What precedes a pointer to device memory."""
    int64: str = "long long"
    float_suffix: str = "f"
    """What turns `sin` into the float32 function."""
    vector: str = "typedef {scalar} {name} __attribute__((vector_size({bytes})));"
    """Declares a vector of `{lanes}` lanes. Empty if the language has none."""
    simd: str = ""
    """A line before each loop whose iterations are independent, but for sums and extremes."""
    missing: frozenset[str] = frozenset()
    """Intrinsics that the maths library lacks, such as "lgamma". They are spelled out."""


@dataclass(frozen=True)
class CDialect:
    """Generates the pointwise, reduction, scan, indexing, sort and matmul kernels of a backend.

    `compile(device, source)` returns a binary, which is cached on disk. `load(device, binary)`
    returns `run(items, arguments, *handles)`, which queues `items` work items: `arguments` is the
    bytes of the struct `a`, and each handle is one of the kernel's buffers.
    """

    compile: Callable[[Any, str], bytes]
    load: Callable[[Any, bytes], Run]
    target: Callable[[Any], CTarget] = lambda device: CTarget()
    syntax: CSyntax = CSyntax()

    def register(self, backend: Backend) -> None:
        from phisdk.codegen.c.kernels import register

        register(self, backend)
