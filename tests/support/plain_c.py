"""A backend whose kernels are plain C, built by the system's compiler."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from phisdk.plugin import REALS, Backend, CDialect, CTarget, Device

GUARD = 64
GPU_SHAPED = CTarget(threads=4096, grain=1, registers=8, private_bytes=192)


class Memory(Device):
    """Host memory that starts out poisoned, and is checked for writes past its ends."""

    def alloc(self, nbytes):
        return np.full(nbytes + 2 * GUARD, 0xFF, np.uint8)[GUARD:-GUARD]

    def free(self, handle):
        pass

    def write(self, handle, offset, host):
        handle[offset : offset + len(host)] = host

    def read(self, handle, offset, host):
        host[:] = handle[offset : offset + len(host)]

    def compile(self, source):
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "kernel.so")
            command = ["cc", "-std=c99", "-shared", "-fPIC", "-o", library, "-xc", "-", "-lm"]
            done = subprocess.run(command, input=source, text=True, capture_output=True)
            assert done.returncode == 0, done.stderr + source
            return library.read_bytes()

    def load(self, binary):
        with tempfile.NamedTemporaryFile(suffix=f"-{hash(binary)}.so") as file:
            file.write(binary)
            file.flush()
            kernel = ctypes.CDLL(file.name).phi_kernel

        def run(items, arguments, *handles):
            kernel(ctypes.c_longlong(items), arguments, *(h.ctypes for h in handles))
            for handle in handles:
                assert (handle.base[:GUARD] == 0xFF).all() and (handle.base[-GUARD:] == 0xFF).all()

        return run


def plain_c(name, target=None, dtypes=REALS, **overrides):
    backend = Backend(name, Memory, api=1, dtypes=dtypes)
    parts = {
        "compile": Memory.compile,
        "load": Memory.load,
        "target": lambda _: target or CTarget(),
    }
    backend.generate(CDialect(**parts | overrides))
    return backend
