"""What the op database is run for. Unlike the database itself, this is harmless to import."""

import torch

MAIN_SUITE = "float32:values"
SUITES = [
    *(f"{dtype}:values" for dtype in ("float32", "int64", "bool", "float16", "bfloat16")),
    *(f"float32:{mode}" for mode in ("gradients", "noncontiguous", "in-place", "out", "errors")),
    *(
        f"float32:{mode}"
        for mode in ("permuted", "permuted-gradients", "second-gradients", "extremes")
    ),
    "float32:bad-arguments",
    *(
        f"float32:module-{mode}"
        for mode in ("training", "permuted-training", "eval", "inference", "errors")
    ),
    "float32:optimizers",
]


def core_overloads():
    names = [name.partition("::") for name in torch._C._dispatch_get_all_op_names()]
    parts = [name.partition(".") for space, _, name in names if space == "aten"]
    found = [getattr(getattr(torch.ops.aten, op), form or "default") for op, _, form in parts]
    return [op for op in found if torch.Tag.core in op.tags]
