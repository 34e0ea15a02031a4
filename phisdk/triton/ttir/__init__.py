"""From Triton's own IR, TTIR, to a kernel in ours."""

from phisdk.triton.ttir import elementwise, libdevice, memory, reductions, structure, views
from phisdk.triton.ttir.translator import Translation, translate

# Importing a module of rules registers them.
__all__ = [
    "Translation", "elementwise", "libdevice", "memory", "reductions", "structure", "translate",
    "views",
]  # fmt: skip
