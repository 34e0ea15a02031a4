"""A rewrite never changes a result: each pattern, altered in code and in data, against eager."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import phisdk
from phisdk import ops
from phisdk_sim import SimDevice, sim
from support.mutated_patterns import PATTERNS, Mutation
from support.programs import compiled, launched
from support.torch_device import each

EXTREME = [0.0, 2.0**40, 2.0**-40]
NOT_FINITE = [math.nan, math.inf, -math.inf]


@pytest.fixture(scope="module")
def written():
    """The simulator with a kernel named for each recognised op, as a tuned backend has."""
    backend = phisdk.Backend("written", SimDevice, api=1)
    for kernel in sim.all_kernels():
        backend.add(replace(kernel, backend=backend.name))
    for op in (ops.rms_norm, ops.gated, ops.silu):
        if not sim.kernels(op.op):
            backend.add(replace(sim.kernels(None)[-1], backend=backend.name, op=op.op))

    @backend.kernel(ops.rotary, layout="ANY")
    def rotary(ctx, out, x, cos, sin):
        def run(out, x, cos, sin):
            a, b = np.split(x, 2, -1)
            with np.errstate(all="ignore"):
                out[...] = np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

        ctx.device.launch("rotary", run, *map(ctx.device.view, (out, x, cos, sin)))

    yield phisdk.register_backend(backend).name
    phisdk.unregister_backend(backend.name)


def datasets(pattern, rng):
    """Ordinary inputs, then each input in turn with special values in an element or a slice."""

    def ordinary():
        source = torch.Generator().manual_seed(rng.getrandbits(32))
        return [torch.randn(shape, generator=source) for shape in pattern.shapes]

    yield "ordinary inputs", ordinary()
    for position, shape in enumerate(pattern.shapes):
        for value in EXTREME + NOT_FINITE * (position not in pattern.finite):
            inputs, index = ordinary(), [rng.randrange(size) for size in shape]
            if not math.isfinite(value):
                index[rng.randrange(len(index))] = rng.choice([slice(None), 0])
            inputs[position][tuple(index)] = value
            yield f"{value} at {index} of input {position}", inputs
    if pattern.weight_count:
        inputs = ordinary()
        inputs[0] /= 2.0**122
        inputs[-pattern.weight_count] *= 2.0**122
        yield "huge weights and a tiny input", inputs


def check(pattern, chosen, device, rng):
    """Returns the ops that the compiled pattern launches on ordinary inputs."""
    count = len(pattern.shapes) - pattern.weight_count
    module = torch.nn.Module()
    for position, shape in enumerate(pattern.shapes[count:]):
        module.register_buffer(f"weight{position}", torch.empty(shape, device=device))

    def function(*inputs):
        mutation = Mutation(chosen)
        return pattern.function(mutation, *inputs), *mutation.also_returned

    torch.compiler.reset()
    run, first = compiled(lambda *x: function(*x, *module.buffers()), fullgraph=True), None
    for label, inputs in datasets(pattern, rng):
        for weight, value in zip(module.buffers(), inputs[count:], strict=True):
            weight.copy_(value)
        results, names = launched(run, *(x.to(device) for x in inputs[:count]))
        first = first or names
        # The CPU's flash kernel turns a short row of NaN into zeros.
        with sdpa_kernel(SDPBackend.MATH):
            expected = function(*inputs)
        torch.testing.assert_close(
            [x.cpu() for x in results],
            expected,
            rtol=1e-3,
            atol=1e-4,
            equal_nan=True,
            msg=lambda text, label=label: f"with {chosen} and {label}: {text}",
        )
    return first


def single_mutations(pattern):
    survey = Mutation({})
    pattern.function(survey, *map(torch.ones, pattern.shapes))
    return [{place: change} for place, changes in survey.offered.items() for change in changes]


def random_mutations(pattern, count):
    """Of one place or two."""
    rng, singles = random.Random(0), single_mutations(pattern)
    return [rng.choice(singles) | rng.choice([{}, rng.choice(singles)]) for _ in range(count)]


def is_valid(pattern, chosen):
    try:
        pattern.function(Mutation(chosen), *map(torch.ones, pattern.shapes))
    except (RuntimeError, IndexError):
        return False
    return True


def check_all(pattern, mutations, device):
    valid = [chosen for chosen in mutations if is_valid(pattern, chosen)]
    assert 2 * len(valid) >= len(mutations)
    for chosen in valid:
        check(pattern, chosen, device, random.Random(repr(chosen)))


@each("pattern", **PATTERNS)
def test_the_unaltered_pattern_is_one_launch_and_right_on_special_values(phi, written, pattern):
    assert check(pattern, {}, phi(written), random.Random(0)) == [pattern.becomes]


@each("pattern", **PATTERNS)
def test_a_few_random_mutations_agree_with_eager(phi, written, pattern):
    check_all(pattern, random_mutations(pattern, 5), phi(written))


@pytest.mark.slow
@each("pattern", **PATTERNS)
def test_every_single_mutation_and_many_pairs_agree_with_eager(phi, written, pattern):
    check_all(pattern, single_mutations(pattern) + random_mutations(pattern, 60), phi(written))


@pytest.mark.slow
@each("pattern", **PATTERNS)
def test_random_mutations_on_every_backend(phi, any_place, pattern):
    check_all(pattern, [{}, *random_mutations(pattern, 5)], phi(any_place))
