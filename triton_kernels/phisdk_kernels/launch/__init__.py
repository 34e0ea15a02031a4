"""Plan a launch once per signature; then run it on buffers, compiled or interpreted."""

from .arguments import Buffer, Call, Scalar, Scratch, Tiles, Varying
from .inspection import Report, inspect_plan
from .machine import (
    A100,
    H100,
    INTERPRETER,
    MI300X,
    Machine,
    machine_for,
    processor,
    running_on,
    stand_in,
)
from .plan import Plan, cached_plan, forget_plans, load_source, precompile
from .source import jit_source
from .spec import Spec

__all__ = [
    "A100",
    "H100",
    "INTERPRETER",
    "MI300X",
    "Buffer",
    "Call",
    "Machine",
    "Plan",
    "Report",
    "Scalar",
    "Scratch",
    "Spec",
    "Tiles",
    "Varying",
    "cached_plan",
    "forget_plans",
    "inspect_plan",
    "jit_source",
    "load_source",
    "machine_for",
    "precompile",
    "processor",
    "running_on",
    "stand_in",
]
