"""phisdk beside tinygrad on one OpenCL device. Needs `pip install tinygrad ./plugins/opencl`."""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.table import Table

import phisdk
from phisdk import ops
from phisdk.ops import scalar

os.environ["DEV"] = "CL"
import tinygrad

ROUNDS = 15


class Case(NamedTuple):
    name: str
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    shapes: list[tuple[int, ...]]
    calls: int
    goal: float = 1
    """How many times faster phisdk must be."""
    jit: bool = True


def add(x: Any, y: Any) -> Any:
    return x + y


def product(x: Any, y: Any) -> Any:
    return x @ y


def gated(gate: Any, up: Any) -> Any:
    return gate * scalar.sigmoid(gate) * up


def normalized(x: Any, weight: Any) -> Any:
    return x * scalar.rsqrt(scalar.sum(x * x) / scalar.size((1,)) + 1e-6) * weight


CASES = [
    Case("add 4x4, no JIT", ops.add, add, [(4, 4)] * 2, 100, goal=20, jit=False),
    Case("add 4x4", ops.add, add, [(4, 4)] * 2, 100),
    Case("add 2048x2048", ops.add, add, [(2048, 2048)] * 2, 5),
    Case("softmax 1024x1024", ops.softmax, lambda x: x.softmax(), [(1024, 1024)], 5),
    Case("matmul 512", ops.matmul, product, [(512, 512)] * 2, 3),
    Case("matmul 1024", ops.matmul, product, [(1024, 1024)] * 2, 1),
    Case("linear 1x576x1536", ops.linear, lambda x, w: x @ w.T, [(1, 576), (1536, 576)], 20),
    Case("matmul 1x768x3072", ops.matmul, product, [(1, 768), (768, 3072)], 10),
    Case(
        "fused SwiGLU 128x1536",
        partial(ops.fused, gated),
        lambda gate, up: gate.silu() * up,
        [(128, 1536)] * 2,
        10,
    ),
    Case(
        "fused RMSNorm 128x576",
        partial(ops.fused, normalized, axes=(1,)),
        lambda x, weight: x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt() * weight,
        [(128, 576), (576,)],
        10,
    ),
]


def seconds(call: Callable[[], Any], wait: Callable[[], None], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        call()
    wait()
    return (time.perf_counter() - start) / calls


def measure(case: Case) -> tuple[float, float]:
    """The best time of each, taking turns so that both meet the same noise."""
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in case.shapes]
    ours = [phisdk.tensor(array, "opencl") for array in arrays]
    theirs = [tinygrad.Tensor(array).realize() for array in arrays]

    def realized(*operands: Any) -> Any:
        return case.theirs(*operands).realize()

    peer = tinygrad.TinyJit(realized) if case.jit else realized
    for _ in range(3):
        expected = peer(*theirs).numpy()
    np.testing.assert_allclose(case.ours(*ours).numpy(), expected, rtol=1e-4, atol=1e-3)
    sides = [
        (lambda: case.ours(*ours), lambda: phisdk.synchronize("opencl")),
        (lambda: peer(*theirs), tinygrad.Device["CL"].synchronize),
    ]
    times = [[seconds(*side, case.calls) for side in sides] for _ in range(ROUNDS)]
    ours_best, theirs_best = np.min(times, axis=0)
    return ours_best, theirs_best


def main() -> int:
    name = phisdk.get_device("opencl").info.name
    if tinygrad.Device["CL"].device_name != name:
        sys.exit(f"tinygrad chose {tinygrad.Device['CL'].device_name}, and phisdk {name}")
    table = Table("float32", "phisdk, us", "tinygrad, us", "times faster", "goal", title=name)
    missed = False
    with phisdk.config(fallback="error"):
        for case in CASES:
            ours, theirs = measure(case)
            missed |= theirs / ours < case.goal
            figures = (ours * 1e6, theirs * 1e6, theirs / ours, case.goal)
            table.add_row(case.name, *(f"{figure:,.1f}" for figure in figures))
    Console().print(table)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
