import pytest

import phisdk
import phisdk.graph
from support.programs import assert_close, compiled, native
from support.random_programs import random_program


def expected(program, inputs):
    """The results on PyTorch's CPU, then the inputs as the program leaves them."""
    inputs = [x.clone() for x in inputs]
    return [*program(*inputs), *inputs]


def check(seed, places):
    program, inputs = random_program(seed, 8 + seed % 50)
    run = phisdk.graph.compile(program)
    for _ in range(2):
        given = [native([x], places[(seed + i) % len(places)])[0] for i, x in enumerate(inputs)]
        assert_close([*run(*given), *given], expected(program, inputs), 2e-3)


def test_random_programs_match_pytorch(any_place):
    for seed in range({"opencl": 3, "gpu_interp": 6}.get(any_place, 80)):
        check(seed, [any_place])


def test_random_programs_on_mixed_places():
    for seed in range(100, 160):
        check(seed, ["sim_xpu", "cpu", "sim:1", "sim_xpu"])


@pytest.mark.slow
def test_many_random_programs(any_place):
    for seed in range(1000, 1000 + {"opencl": 60, "gpu_interp": 150}.get(any_place, 2000)):
        check(seed, [any_place])


@pytest.mark.parametrize("place", ["sim", "sim_xpu", None])
def test_random_programs_through_torch_compile(phi, place):
    for seed in range(200, 207):
        program, inputs = random_program(seed)
        given = [x.to(phi(place) if place else "cpu", copy=True) for x in inputs]
        results = compiled(program, dynamic=False)(*given)
        assert_close([*results, *given], expected(program, inputs), 2e-3)
