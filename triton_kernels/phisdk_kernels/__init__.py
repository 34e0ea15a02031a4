"""Triton kernels on torch tensors: `plan_*` binds a launch, and `functional` wraps them."""

from ._triton.compiler import compile_kernel
from .adamw import adamw_factors, adamw_table, plan_adamw
from .attention import heads_fit, plan_attention, plan_attention_backward
from .convolution import Window, plan_conv2d, plan_conv2d_weight_gradient
from .cross_entropy import plan_cross_entropy, plan_cross_entropy_backward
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
    load_source,
    machine_for,
    precompile,
    processor,
    running_on,
    stand_in,
)
from .matmul import plan_matmul, tf32_allowed
from .norm import plan_norm, plan_norm_backward
from .rotary import plan_rotary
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
    "Window",
    "adamw_factors",
    "adamw_table",
    "compile_kernel",
    "heads_fit",
    "inspect_plan",
    "jit_source",
    "load_source",
    "machine_for",
    "plan_adamw",
    "plan_attention",
    "plan_attention_backward",
    "plan_conv2d",
    "plan_conv2d_weight_gradient",
    "plan_cross_entropy",
    "plan_cross_entropy_backward",
    "plan_gated",
    "plan_gated_backward",
    "plan_matmul",
    "plan_norm",
    "plan_norm_backward",
    "plan_rotary",
    "plan_softmax",
    "plan_softmax_backward",
    "precompile",
    "processor",
    "running_on",
    "stand_in",
    "tf32_allowed",
]
