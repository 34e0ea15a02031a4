"""Host memory, and kernels that have finished when their launch returns."""

from __future__ import annotations

import _ctypes
import ctypes
import os
import struct
import sys
import tempfile
import weakref
from collections.abc import Callable
from functools import cache
from itertools import count
from typing import Any

import numpy as np

from phisdk.plugin import Bytes, CTarget, Device, cached_binary
from phisdk_cc import pool
from phisdk_cc.syntax import TINY
from phisdk_cc.toolchain import Toolchain, find_compiler, processor_name

_ALIGNMENT = 64
_SERIAL = count()


class Block(int):
    """A handle: the address of some memory, which `memory` keeps alive."""

    memory: Bytes


def _open_library(binary: bytes) -> ctypes.CDLL:
    # The loader knows libraries by their paths, so no name may come twice.
    with tempfile.NamedTemporaryFile(suffix=f"-{next(_SERIAL)}.so") as file:
        file.write(binary)
        file.flush()
        return ctypes.CDLL(file.name)


@cache
def _header(buffers: int) -> Callable[..., bytes]:
    """Packs the pool's `Launch`."""
    return struct.Struct(f"={4 + buffers}q").pack


class Processor(Device):
    survives_fork = True

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.capacity = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        self.toolchain = toolchain = Toolchain()
        key = repr((toolchain.identity, pool.SOURCE))
        self._launch = cached_binary(
            key, lambda: toolchain.build(pool.SOURCE, "-O2", "-pthread"), _open_library
        ).phi_launch
        self._launch.restype = None
        self._default_threads = pool.default_threads()

    @classmethod
    def count(cls) -> int:
        find_compiler()
        return 1

    @classmethod
    def describe(cls, index: int) -> str:
        return f"{processor_name()}, {pool.core_count()} cores, through {find_compiler()[0]}"

    def alloc(self, nbytes: int) -> Block:
        memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % _ALIGNMENT
        return self.borrow(memory[start : start + nbytes])

    def free(self, handle: Block) -> None:
        """NumPy frees the memory with its last reference."""

    def borrow(self, host: Bytes) -> Block:
        block = Block(host.ctypes.data)
        block.memory = host
        return block

    def lend(self, handle: Block) -> Bytes:
        return handle.memory

    def write(self, handle: Block, offset: int, host: Bytes) -> None:
        handle.memory[offset : offset + len(host)] = host

    def read(self, handle: Block, offset: int, host: Bytes) -> None:
        host[:] = handle.memory[offset : offset + len(host)]

    def copy(
        self, handle: Block, offset: int, peer: Device, source: Any, source_offset: int, nbytes: int
    ) -> bool:
        if peer is self:
            self.write(handle, offset, source.memory[source_offset : source_offset + nbytes])
        return peer is self

    def threads(self) -> int:
        """As many as PyTorch's own kernels would use."""
        count_threads = getattr(sys.modules.get("torch"), "get_num_threads", None)
        return count_threads() if count_threads else self._default_threads

    def target(self) -> CTarget:
        return CTarget(
            toolchain=self.toolchain.identity,
            threads=pool.core_count(),
            vector_bytes=self.toolchain.vector_bytes,
            registers=self.toolchain.registers,
            private_bytes=512 << 10,
            argument_bytes=4096,
            atomic_bytes=8,
        )

    def compile(self, source: str) -> bytes:
        options = ["-O1"] if source.startswith(TINY) else self.toolchain.optimizing
        # The interpreter has loaded the C library already, and linking to it takes long.
        unlinked = ["-nostdlib"] if sys.platform == "linux" else []
        return self.toolchain.build(source, *options, *unlinked)

    def load(self, binary: bytes) -> Callable[..., None]:
        library = _open_library(binary)
        kernel = ctypes.cast(library.phi_kernel, ctypes.c_void_p).value
        launch, threads = self._launch, self.threads

        def run(items: int, arguments: bytes, *blocks: Block) -> None:
            count = len(blocks)
            launch(
                _header(count)(kernel, count, items, items > 1 and threads(), *blocks) + arguments
            )

        # A process can map only so many libraries.
        weakref.finalize(run, _ctypes.dlclose, library._handle).atexit = False
        return run
