"""The system's C compiler, and what it knows of this processor."""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from phisdk.plugin import errors

INSTALL = "install one, as with `sudo apt-get install gcc`, or name yours in the variable CC"

# No fast-math option: the kernels rely on NaN, and on the order of rounding.
_OPTIONS = [
    "-shared", "-fPIC", "-pipe", "-w", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off",
    "-fno-strict-aliasing", "-fno-stack-protector", "-fno-asynchronous-unwind-tables",
]  # fmt: skip
_GCC_VECTORIZER = [
    "-ftree-vectorize",
    "-fvect-cost-model=dynamic",
    "-fpeel-loops",
    # A loop over one vector must not be unrolled before it is vectorized, nor become a memcpy.
    "--param=max-completely-peel-times=4",
    "-fno-tree-loop-distribute-patterns",
    # These turn selections into branches that the vectorizer cannot undo.
    "-fno-thread-jumps",
    "-fno-tree-pre",
    "-fno-tree-sink",
]


def find_compiler() -> list[str]:
    """The command that runs it."""
    named = shlex.split(os.environ.get("CC", ""))
    for command in [named] if named else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CC names {named[0]!r}, which is not installed" if named else "it needs a C compiler"
    raise errors.UnavailableError(f"{missing}; {INSTALL}")


class Toolchain:
    def __init__(self) -> None:
        is_x86 = platform.machine().lower() in ("x86_64", "amd64")
        self.command = [*find_compiler(), "-march=native" if is_x86 else "-mcpu=native", *_OPTIONS]
        macros = self._run("-E", "-dM", source="")
        self.has_512_bits = "__AVX512F__ " in macros
        self.vector_bytes = 64 if self.has_512_bits else 32 if "__AVX__ " in macros else 16
        self.registers = 16 if is_x86 and not self.has_512_bits else 32
        self.optimizing = ["-O2", *["-mprefer-vector-width=512"] * self.has_512_bits]
        self.optimizing += _GCC_VECTORIZER * ("__clang__ " not in macros)
        # The macros name the compiler's version and every instruction set that it may use.
        described = [
            *self.command,
            *self.optimizing,
            processor_name(),
            *sorted(macros.splitlines()),
        ]
        self.identity = hashlib.sha256("\n".join(described).encode()).hexdigest()

    def build(self, source: str, *options: str) -> bytes:
        """A shared library."""
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "kernel.so")
            self._run("-o", str(library), *options, source=source)
            return library.read_bytes()

    def _run(self, *options: str, source: str) -> str:
        command = [*self.command, "-xc", "-", *options]
        done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
        if done.returncode:
            raise errors.KernelError(f"{shlex.join(command)} failed:\n{done.stderr[-2000:]}")
        return done.stdout


@cache
def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
