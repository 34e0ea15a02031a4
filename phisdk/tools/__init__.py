"""Tools for bringing up a backend: a profile, what to write next, and a numerics check."""

from phisdk.tools.missing import MissingKernel
from phisdk.tools.numerics import Divergence, Numerics, check_numerics
from phisdk.tools.profiler import Profile, Row, profile
from phisdk.tools.reproducer import load_tensor

__all__ = [
    "Divergence", "MissingKernel", "Numerics", "Profile", "Row", "check_numerics", "load_tensor",
    "profile",
]  # fmt: skip
