"""Random small programs, compiled on a device and run op by op on the reference."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import numpy as np

from phisdk import graph, ops
from phisdk.core.dtype import DataType
from phisdk.core.place import CPU, Place
from phisdk.core.tensor import Tensor
from phisdk.dispatch.config import config
from phisdk.dispatch.discovery import get_backend, get_runtime
from phisdk.graph.onnx.device import OnnxDevice
from phisdk.testing.results import Mismatch
from phisdk.tools.closeness import Array, Tolerance, difference, tolerance_for

PROGRAMS = 12
STEPS = 6
WIDTH = 8


def _overwritten(x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    result = ops.copy(x)
    ops.copy_(result[:, 1::2], y[:, : WIDTH // 2])
    return result


def _convolved(x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    return ops.conv2d(x[None, None], weight[None, None, :3, :3], None, 1, 1)[0, 0]


# Each takes two (rows, WIDTH) tensors and a square weight, and gives another such tensor.
_STEPS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "add": lambda x, y, weight: x + y,
    "add a row": lambda x, y, weight: x + weight[2],
    "mul": lambda x, y, weight: x * y * 0.5,
    "relu": lambda x, y, weight: ops.relu(x),
    "tanh": lambda x, y, weight: ops.tanh(x),
    "matmul": lambda x, y, weight: x @ weight,
    "linear": lambda x, y, weight: ops.linear(x, weight, weight[0]),
    "matmul of a transpose": lambda x, y, weight: x @ (y.mT @ y) * 0.1,
    "conv2d": _convolved,
    "softmax": lambda x, y, weight: ops.softmax(x, 0),
    "sum": lambda x, y, weight: x - ops.sum(y, 1, True) * 0.1,
    "cat of halves": lambda x, y, weight: ops.cat([x[:, WIDTH // 2 :], y[:, ::2]], 1),
    "permute": lambda x, y, weight: x.reshape(-1, 2, WIDTH // 2).mT.reshape(-1, WIDTH),
    "expand": lambda x, y, weight: ops.copy(x[-1:].expand(y.shape)),
    "write to a part": _overwritten,
}


def has_compiler(place: Place) -> bool:
    return bool(get_backend(place).region_compiler) or isinstance(
        get_runtime(place).device, OnnxDevice
    )


def programs(place: str) -> None:
    """Compiled programs are right at several sizes, and after their weights change."""
    stored = get_backend(Place(place)).stores(get_runtime(place))
    floats = (DataType.float32, DataType.float16, DataType.bfloat16)
    with config(fallback="allow"):
        for dtype in [dtype for dtype in floats if dtype in stored][:1]:
            for seed in range(PROGRAMS):
                _check_program(place, dtype, seed)


def _check_program(place: str, dtype: DataType, seed: int) -> None:
    chooser, rng = random.Random(seed), np.random.default_rng(seed)
    steps = [(chooser.choice(list(_STEPS)), chooser.randrange(at + 1)) for at in range(STEPS)]

    def function(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        values = [x]
        for name, other in steps:
            values.append(_STEPS[name](values[-1], values[other], weight))
        return values[-1], values[STEPS // 2]

    def drawn(rows: int) -> Array:
        return rng.uniform(-0.5, 0.5, (rows, WIDTH)).astype(dtype.numpy)

    weight = drawn(WIDTH)
    scope = graph.Scope({"weight": ops.tensor(weight, place)})
    compiled = graph.compile(lambda x: function(x, scope["weight"]), scope=scope)
    one_op: Any = tolerance_for(get_backend(Place(place)).tolerances, ["matmul"], dtype)
    tolerance = Tolerance(*(STEPS * limit for limit in (one_op.rtol, one_op.atol)))
    for rows, change in [(5, ""), (3, ""), (3, "written to"), (3, "replaced"), (WIDTH, "")]:
        x, weight = drawn(rows), drawn(WIDTH) if change else weight
        if change == "written to":
            ops.copy_(scope["weight"], ops.tensor(weight, place))
        elif change == "replaced":
            scope["weight"] = ops.tensor(weight, place)
        expected = function(ops.tensor(x, CPU), ops.tensor(weight, CPU))
        for got, want in zip(compiled(ops.tensor(x, place)), expected, strict=True):
            if found := difference(got.numpy(), want.numpy(), tolerance):
                after = f", after its weight was {change}" if change else ""
                names = ", ".join(name for name, _ in steps)
                raise Mismatch(f"the program ({names}) on {rows} rows{after}: {found}")
