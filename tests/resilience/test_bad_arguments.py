"""Whatever an op is given, it answers or raises one of the SDK's own errors."""

import inspect
import math
import random

import numpy as np
import pytest

import phisdk
from phisdk import ops

FUNCTIONS = [name for name in ops.__all__ if inspect.isfunction(getattr(ops, name))]
JUNK = [
    None, True, 0, 1, -1, 2, 7, -9, 2**70, 0.5, math.nan, math.inf, 1j, "", "junk", b"x", "float32",
    [], [1], (2, 2), (-1, 3), [[1], [2, 3]], [None], ["a"], {}, object(), np.array(["a"]),
]  # fmt: skip
SHAPES = [(), (0,), (1,), (3,), (3, 3), (2, 0), (1, 3, 3), (1, 3, 4, 4), (3, 3, 1, 1)]
DTYPES = ["bool", "uint8", "int64", "int64", "bfloat16", "float32", "float32", "float32"]


def draw(rng, place):
    def tensor():
        return ops.full(rng.choice(SHAPES), rng.choice([0, 1, 5]), rng.choice(DTYPES), place)

    kind = rng.random()
    if kind < 0.1:
        return [tensor() for _ in range(rng.randrange(3))]
    return tensor() if kind < 0.5 else rng.choice(JUNK)


def plausible(function, rng, place):
    """A sample's arguments, which get past the first checks, or else any at all."""
    op = getattr(function, "op", None)
    if op and op.samples:
        drawn = rng.choice(op.samples).draw(op, phisdk.DataType.float32, np.random.default_rng(0))
        arrays = {name: v for name, v in drawn.items() if isinstance(v, np.ndarray)}
        return drawn | {name: phisdk.tensor(array, place) for name, array in arrays.items()}
    parameters = inspect.signature(function).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    return {p.name: draw(rng, place) for p in required}


def declared(name):
    """An in-place form takes the arguments of its op."""
    is_in_place = name.endswith("_") and "args" in inspect.signature(getattr(ops, name)).parameters
    return getattr(ops, name[:-1] if is_in_place else name)


@pytest.mark.filterwarnings("ignore::phisdk.FallbackWarning")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_only_sdk_errors(name):
    function, rng, refused = getattr(ops, name), random.Random(name), 0
    names = list(inspect.signature(declared(name)).parameters)
    if declared(name) is not function:
        names.remove("out")
    for attempt in range(40):
        place = ("cpu", "sim")[attempt % 2]
        arguments = plausible(declared(name), rng, place)
        arguments[rng.choice(names)] = draw(rng, place)
        target = [] if declared(name) is function else [arguments.pop(names[0])]
        try:
            function(*target, **arguments)
            phisdk.synchronize("sim")
        except phisdk.PhiError as error:
            assert not isinstance(error, phisdk.errors.KernelError), "a kernel met bad input"
            refused += 1
    assert refused
