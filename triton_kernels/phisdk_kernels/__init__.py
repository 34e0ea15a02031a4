"""Triton kernels on torch tensors: `plan_*` binds a launch, and `functional` wraps them."""

from .epilogue import Epilogue
from .gated import plan_gated, plan_gated_backward
from .launch import (
    A100,
    H100,
    INTERPRETER,
    MI300X,
    Buffer,
    Call,
    Machine,
    Plan,
    Report,
    Scalar,
    Scratch,
    Spec,
    Varying,
    inspect_plan,
    jit_source,
    machine_for,
    precompile,
    running_on,
    stand_in,
)
from .matmul import plan_matmul, tf32_allowed
from .norm import plan_norm, plan_norm_backward
from .softmax import plan_softmax, plan_softmax_backward

__all__ = [
    "A100",
    "H100",
    "INTERPRETER",
    "MI300X",
    "Buffer",
    "Call",
    "Epilogue",
    "Machine",
    "Plan",
    "Report",
    "Scalar",
    "Scratch",
    "Spec",
    "Varying",
    "inspect_plan",
    "jit_source",
    "machine_for",
    "plan_gated",
    "plan_gated_backward",
    "plan_matmul",
    "plan_norm",
    "plan_norm_backward",
    "plan_softmax",
    "plan_softmax_backward",
    "precompile",
    "running_on",
    "stand_in",
    "tf32_allowed",
]
