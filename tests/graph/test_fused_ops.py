import numpy as np
import pytest
import torch
import torch.nn.functional as F

import phisdk
from phisdk import errors, graph, ops
from phisdk.dispatch.op import OPS
from phisdk.graph.patterns import PLUGIN_PATTERNS
from phisdk.plugin import Sample, Tensor, fused_op, plain_form_of
from phisdk.testing import Given, Mismatch, check
from phisdk.torch.compile.custom_ops import torch_op
from support.plugins import toy, view
from support.programs import assert_close, compiled, launched, native, randn


@pytest.fixture(scope="module")
def dense_block():
    @fused_op(samples=[Sample((3, 5), (4, 5), (4,), (3, 4))])
    def dense_block(x: Tensor, weight: Tensor, bias: Tensor, skip: Tensor, gain: float = 1.0):
        return ops.relu(ops.linear(x, weight, bias)) * gain + skip

    @plain_form_of(dense_block)
    def clamped(x: Tensor, weight: Tensor, bias: Tensor, skip: Tensor, gain: float = 1.0):
        return ops.clamp(ops.linear(x, weight, bias), 0) * gain + skip

    yield dense_block
    del OPS["dense_block"]
    PLUGIN_PATTERNS[:] = [x for x in PLUGIN_PATTERNS if x.op is not dense_block.op]


@pytest.fixture
def vendor(register, dense_block):
    def make(error=0):
        backend = toy()

        @backend.kernel(dense_block, dtypes=["float32"])
        def kernel(ctx, out, x, weight, bias, skip, *, gain):
            hidden = np.maximum(view(x) @ view(weight).T + view(bias), 0)
            view(out)[...] = hidden * gain + view(skip) + error

        register(backend)

    return make


def arguments():
    return randn((2, 3, 4), (4, 4), (4,), (2, 3, 4))


SPELLINGS = [
    lambda x, w, b, skip: F.linear(x, w, b).relu() * 0.25 + skip,
    lambda x, w, b, skip: skip + 3 * F.linear(x, w.T, b).relu(),
    lambda x, w, b, skip: F.linear(x, w, b).clamp(min=0) * 0.25 + x,
]
LOOKALIKES = [
    lambda x, w, b, skip: F.linear(x, w, b).clamp(min=0.5) * 0.25 + skip,
    lambda x, w, b, skip: F.linear(x, w, b).relu().flip(0) * 0.25 + skip,
    lambda x, w, b, skip: F.linear(x, w, b).view(3, 2, 4).transpose(0, 1).relu() * 0.25 + skip,
    lambda x, w, b, skip: torch.add(F.linear(x, w, b).relu() * 0.25, skip, alpha=2),
    lambda x, w, b, skip: (hidden := F.linear(x, w, b).relu()) * 0.25 + skip - hidden,
]


@pytest.mark.parametrize("function", SPELLINGS + LOOKALIKES)
def test_compile_finds_the_plain_form_and_nothing_else(vendor, phi, function):
    vendor()
    given = [x.to(phi("toy")) for x in arguments()]
    with phisdk.trace() as trace:
        assert_close(compiled(function)(*given), function(*arguments()))
    assert trace.launches["dense_block"] == (function in SPELLINGS)


def test_a_backend_without_the_kernel_runs_the_program_as_written(dense_block):
    run = graph.compile(lambda x, w, b, skip: ops.relu(ops.linear(x, w, b)) * 0.25 + skip)
    result, launches = launched(run, *native(arguments()))
    assert_close(result, SPELLINGS[0](*arguments()))
    assert "dense_block" not in launches


@pytest.mark.parametrize("place", ["toy", "cpu"])
@pytest.mark.parametrize("wrap", [lambda function: function, compiled])
def test_pytorch_can_call_it(vendor, phi, place, wrap):
    vendor()
    operator = torch_op("dense_block")
    given = [x.to(phi(place) if place == "toy" else place) for x in arguments()]
    with phisdk.trace() as trace:
        result = wrap(lambda *xs: operator(*xs, gain=0.25))(*given)
    assert_close(result, SPELLINGS[0](*arguments()))
    assert trace.launches["dense_block"] == (place == "toy")


def test_the_kit_compares_the_kernel_with_the_plain_form(vendor):
    vendor(error=0.1)
    shapes = {"x": (3, 5), "weight": (4, 5), "bias": (4,), "skip": (3, 4)}
    with pytest.raises(Mismatch, match="differ"):
        check("toy", "dense_block", **{name: Given(shape) for name, shape in shapes.items()})


def test_a_bad_declaration_is_refused_and_leaves_no_op():
    def relu(x: Tensor):
        return ops.relu(x)

    def untyped(x):
        return ops.relu(x)

    def in_place(x: Tensor):
        return ops.relu_(x)

    for plain, cause in [(relu, "already"), (untyped, "annotated"), (in_place, "write to none")]:
        with pytest.raises(errors.PluginError, match=cause):
            fused_op(samples=[Sample((3,))])(plain)
    assert not {"untyped", "in_place"} & OPS.keys()
