import itertools
import random

import pytest
import torch

import phisdk
from phisdk import errors, graph, ops
from phisdk.graph.mincut import FIRST, SECOND, cheapest_cut
from phisdk.graph.summary import Transfer
from phisdk.plugin import Backend, DataLayout
from phisdk_sim import SimDevice, sim
from support.programs import assert_close, launched, native, randn


@pytest.fixture
def young(register):
    """A device with matmul, add, cat and sum, on which tanh must run on the host."""
    backend = Backend("young", SimDevice, api=1)
    for op in (ops.matmul, ops.add, ops.sum, ops.copy):
        (kernel, *_) = [k for k in sim.kernels(op.op) + sim.kernels(None) if not k.supports]
        backend.kernel(op, layout=DataLayout.ANY, builds=True)(kernel.build)
    return register(backend).name


def random_graph(seed):
    """Steps of (op, arguments), and the rows of each value. Value 0 and 1 are the inputs."""
    rng, rows, steps = random.Random(seed), [7, 7], []
    while len(steps) < 12:
        kind = rng.choice(["add", "add", "add", "sum", "tanh", "tanh", "matmul"])
        arguments = tuple(rng.randrange(len(rows)) for _ in range(1 + (kind == "add")))
        if (kind, arguments) not in steps and not (kind == "sum" and rows[arguments[0]] == 1):
            steps.append((kind, arguments))
            rows.append(1 if kind == "sum" else max(rows[at] for at in arguments))
    read = {at for _, arguments in steps for at in arguments}
    return steps, rows, [at for at in range(2, len(rows)) if at not in read]


def least_bytes(steps, rows, results):
    choices = [{"tanh": "h", "matmul": "d"}.get(kind, "hd") for kind, _ in steps]

    def cost(chosen):
        homes = ["d", "d", *chosen]
        needs = {(at, "d") for at in results}
        needs |= {(at, side) for (_, args), side in zip(steps, chosen, strict=True) for at in args}
        return sum(rows[at] * 5 * 4 for at, side in needs if homes[at] != side)

    return min(map(cost, itertools.product(*choices)))


def test_placement_equals_the_brute_force_optimum(young):
    for seed in range(60):
        steps, rows, results = random_graph(seed)

        def function(x, y, weight, steps=steps, results=results):
            library, values = torch if isinstance(x, torch.Tensor) else ops, [x, y]
            for kind, arguments in steps:
                extra = {"sum": (0, True), "matmul": (weight,)}.get(kind, ())
                values.append(getattr(library, kind)(*(values[at] for at in arguments), *extra))
            return tuple(values[at] for at in results)

        inputs = randn((7, 5), (7, 5), (5, 5), seed=seed)
        given = native(inputs, young)
        with phisdk.trace() as trace:
            got = graph.compile(function)(*given)
        assert trace.bytes_moved == least_bytes(steps, rows, results)
        assert_close(got, function(*inputs), 1e-3)


@pytest.mark.parametrize("unit", [1, 2**36])
def test_the_cut_is_the_cheapest_even_past_32_bits(unit):
    for seed in range(40):
        rng = random.Random(seed)
        nets = [
            (rng.sample(range(9), rng.randint(2, 4)), rng.randint(1, 50) * unit) for _ in range(12)
        ]

        def cost(first, nets=nets):
            return sum(price for net, price in nets if len({x in first for x in net}) > 1)

        subsets = (s for size in range(8) for s in itertools.combinations(range(2, 9), size))
        found = cheapest_cut(9, nets)
        assert FIRST in found and SECOND not in found
        assert cost(found) == min(cost({FIRST, *subset}) for subset in subsets)


def test_matmul_stays_on_the_device_even_between_fallbacks():
    (x,) = native(randn((8, 8)), "sim_xpu")
    with phisdk.trace() as trace:
        graph.compile(lambda x: ops.tanh(ops.tanh(x) @ ops.sin(x)))(x)
    assert trace.launches_by_place[x.place] == 1
    assert trace.fallbacks == {"tanh": 2, "sin": 1}


def test_only_the_part_that_is_read_crosses():
    (x,) = native(randn((64, 64)), "sim_xpu")
    with phisdk.trace() as trace:
        graph.compile(lambda x: ops.tanh(x[3]) + ops.tanh(x[:, 5]))(x)
    assert trace.bytes_moved <= 3 * 64 * 4


def test_forbidden_fallback_raises_before_anything_is_written():
    def function(x):
        ops.fill_(x, 2.0)
        return ops.tanh(x)

    x, run = ops.ones(3, place="sim_xpu"), graph.compile(function)
    run(ops.clone(x))
    with phisdk.config(fallback="error"), pytest.raises(errors.FallbackError, match="tanh"):
        run(x)
    assert x.tolist() == [1, 1, 1]


def test_forced_fallback_is_obeyed_and_counted():
    (x,) = randn((4, 4))
    given, run = native([x]), graph.compile(lambda x: ops.tanh(x @ x) + 1)
    run(*given)
    with phisdk.config(force_fallback=["matmul"]), phisdk.trace() as trace:
        assert_close(run(*given), (x @ x).tanh() + 1)
    assert trace.fallbacks == {"matmul": 1}


def test_images_stay_channels_last_between_convolutions():
    x, weight = randn((2, 4, 6, 6), (4, 4, 3, 3))
    given, filters = native([x, weight], "sim_xpu")

    def network(x, convolve=ops.conv2d, relu=ops.relu, weight=filters):
        left = convolve(x, weight, None, 1, 1)
        for _ in range(3):
            left = convolve(relu(left), weight, None, 1, 1)
        return relu(left + convolve(x, weight * 2, None, 1, 1))

    run = graph.compile(network)
    with graph.explain() as explanation:
        result, names = launched(run, given)
    assert_close(result, network(x, torch.conv2d, torch.relu, weight), 1e-2)
    assert result.is_contiguous
    steps = explanation.programs[0].steps
    layouts = [s for s in steps if isinstance(s, Transfer) and s.kind == "layout" and not s.kept]
    assert len(layouts) + names.count("copy") == 2, "one for the input and one for the result"
