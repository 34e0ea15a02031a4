"""Kernels from generated source text."""

import functools
import hashlib
import linecache
import weakref
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice


class _Text:
    """Keeps a source readable by `inspect` for as long as any function from it lives."""

    def __init__(self, source: str) -> None:
        digest = hashlib.sha256(source.encode()).hexdigest()[:16]
        self.filename = f"phisdk-generated-{digest}-{id(self):x}.py"
        lines = source.splitlines(keepends=True)
        linecache.cache[self.filename] = (len(source), None, lines, self.filename)
        weakref.finalize(self, linecache.cache.pop, self.filename, None)


@functools.lru_cache(maxsize=4096)
def jit_source(source: str, name: str) -> Any:
    """Run `source` as a module that has `triton`, `tl` and `libdevice`; return its `name`."""
    text = _Text(source if source.endswith("\n") else source + "\n")
    module = {
        "__name__": "phisdk_kernels.generated",
        "__text__": text,
        "libdevice": libdevice,
        "tl": tl,
        "triton": triton,
    }
    exec(compile(source, text.filename, "exec"), module)
    if name not in module:
        raise ValueError(f"the source defines nothing named {name!r}")
    return module[name]
