"""The one selection order, fallback settings, and what kernels are handed."""

import os
import subprocess
import sys

import numpy as np
import pytest

import phisdk
from phisdk import DataLayout, DataType, errors, ops
from phisdk.plugin import Arg, BlockedFormat
from support.plugins import toy, view


@pytest.fixture
def backend(register):
    with phisdk.config(fallback="allow"):
        yield register(toy())


def add_kernel(backend, op, function, **options):
    def kernel(ctx, out, *inputs):
        view(out)[...] = function(*(view(x) for x in inputs if x is not None))

    backend.kernel(op, **options)(kernel)


def test_exact_key_then_widening_then_decomposition_then_cpu(backend):
    x = phisdk.tensor([1.0, 4.0], "toy", "float32")

    def route():
        assert ops.square(x).tolist() == [1, 16]
        found = phisdk.explain("square", x)
        return found.choice.route, found.key and found.key.dtype.name

    add_kernel(backend, ops.square, np.square, dtypes=["float16"])
    assert route() == ("fallback", None)
    add_kernel(backend, ops.mul, np.multiply)
    assert route() == ("decomposition", None)
    add_kernel(backend, ops.square, np.square, dtypes=["float64"])
    assert route() == ("kernel", "float64")
    add_kernel(backend, ops.square, np.square, dtypes=["float32"])
    assert route() == ("kernel", "float32")


def test_a_decomposition_that_would_leave_the_device_falls_back_whole(backend):
    add_kernel(backend, ops.exp, np.exp)
    with phisdk.trace() as trace:
        ops.softmax(phisdk.tensor([1.0, 2.0], "toy"))
    assert trace.fallbacks == {"softmax": 1}
    assert "it needs amax" in trace.reasons["softmax"]


def test_a_kernel_may_decline_and_the_failure_lists_the_keys(backend):
    def is_even(ctx):
        return ctx.input("x").numel % 2 == 0

    add_kernel(backend, ops.exp, np.exp, dtypes=["float32"], supports=is_even)
    with phisdk.config(fallback="error"):
        assert ops.exp(phisdk.tensor([0.0, 0.0], "toy")).tolist() == [1, 1]
        with pytest.raises(errors.FallbackError, match=r"is_even declined.*\(toy, NCHW, float32\)"):
            ops.exp(phisdk.tensor([0.0], "toy"))


def test_an_option_that_a_kernel_does_not_name_is_never_ignored(backend):
    @backend.kernel(ops.gelu)
    def gelu(ctx, out, x):
        view(out)[...] = -1

    x = phisdk.tensor([12.0], "toy")
    assert (ops.gelu(x).item(), ops.gelu(x, " Tanh").item()) == (-1, 12)


def test_kernels_get_dense_promoted_broadcast_non_empty_inputs(backend):
    seen = []

    @backend.kernel(ops.add)
    def add(ctx, out, x, y):
        seen.append([(t.shape, t.dtype, t.is_contiguous) for t in (out, x, y)])
        view(out)[...] = view(x) + view(y)

    x = phisdk.tensor(np.arange(6).reshape(2, 3), "toy")
    assert ops.add(x.mT, 0.5).tolist() == [[0.5, 3.5], [1.5, 4.5], [2.5, 5.5]]
    assert ops.add(x[:0], x[:0]).shape == (0, 3)
    assert seen == [[((3, 2), DataType.float32, True)] * 3]


def test_mistakes_in_registration_are_reported_at_once(backend):
    with pytest.raises(errors.PluginError, match=r"expected \(ctx, out, x, index, \*, dim\)"):
        backend.kernel(ops.gather)(lambda ctx, out, x: None)
    add_kernel(backend, ops.exp, np.exp)
    with pytest.raises(errors.PluginError, match="would never run"):
        add_kernel(backend, ops.exp, np.exp)
    with pytest.raises(errors.InvalidArgumentError, match="did you mean matmul"):
        backend.kernel("matmull")


def test_the_context_holds_flat_inputs_ranges_and_typed_attributes(backend):
    seen = []

    @backend.kernel(ops.cat)
    def cat(ctx):
        seen.append(ctx)
        parts = [view(ctx.inputs[slot]) for slot in ctx.input_range("tensors")]
        view(ctx.output())[...] = np.concatenate(parts, ctx.attr("dim", int))

    x = phisdk.tensor([[1], [2]], "toy")
    assert ops.cat([x, x, x], -1).tolist() == [[1, 1, 1], [2, 2, 2]]
    assert seen[0].input_range(0) == range(3)
    with pytest.raises(errors.DTypeError, match="'dim' of cat is int, not str"):
        seen[0].attr("dim", str)
    with pytest.raises(IndexError, match="no attribute 4"):
        seen[0].attr(4, int)


def test_scalars_and_int_arrays_may_be_tensors_on_a_device():
    two, shape = phisdk.tensor(2, "sim"), phisdk.tensor([2, 1], "sim")
    for _ in range(2):
        assert ops.full(shape, two).tolist() == [[two.item()]] * 2
        assert ops.empty([two, 5]).shape == (two.item(), 5)
        ops.add_(two, 1)


@pytest.mark.parametrize("names", [["*"], "ADD", " relu , add\n", [ops.add]])
def test_forcing_fallback(names):
    x = ops.ones(4, place="sim")
    with phisdk.config(force_fallback=names), phisdk.trace() as trace:
        y = ops.add(ops.copy(x), x)
    assert (trace.fallbacks, trace.launches) == ({"add": 1}, {"copy": 1, "add": 1})
    assert (y.place, y.tolist()) == (x.place, [2] * 4)


def test_settings_from_the_environment():
    code = "import phisdk; phisdk.ops.relu(phisdk.ops.ones(1, place='sim'))"
    settings = {"PHISDK_FALLBACK": " Error\r", "PHISDK_FORCE_FALLBACK": "Add, RELU "}
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | settings, capture_output=True
    )
    assert b"relu cannot run on sim:0, and fallback is forbidden" in done.stderr


def test_bad_settings_name_the_cause():
    with pytest.raises(ValueError, match="warn, allow or error"), phisdk.config(fallback="no"):
        pass


def test_the_support_table_follows_selection():
    table = phisdk.kernels("sim_xpu", ["conv2d", "relu", "cat"])
    levels = {name: row["float32"] for name, row in table.items()}
    assert levels == {"conv2d": "native", "cat": "decomposed", "relu": "fallback"}


def test_explain_predicts_the_bytes_that_move():
    x = ops.copy(ops.ones((1, 3, 4, 4)), layout=DataLayout.NHWC)
    weight = ops.ones((5, 3, 1, 1), place="sim_xpu")
    explanation = phisdk.explain(ops.conv2d, x, weight)
    with phisdk.trace() as trace:
        ops.conv2d(x, weight)
    assert explanation.bytes_moved == trace.bytes_moved == (48 + 15 + 16 * 3) * 4
    assert "conv2d_nhwc" in str(explanation)


@pytest.mark.parametrize(
    ("op", "kernel"),
    [
        ("add", lambda ctx, x, y, out: None),
        ("embedding", lambda ctx, out, weight, index: None),
        ("layer_norm", lambda ctx, out, x, normalized_shape, weight, bias, eps: None),
    ],
)
def test_arguments_in_the_wrong_order_are_refused(backend, op, kernel):
    with pytest.raises(errors.PluginError, match=r"expected \(ctx, out, "):
        backend.kernel(op)(kernel)


def test_a_format_that_cannot_pack_is_named(backend):
    blocks = BlockedFormat("eights", lambda w: w.reshape(-1, 8), lambda w, shape: w.reshape(shape))
    backend.kernel("sign", args={"x": Arg(format=blocks)})(lambda ctx, out, x: None)
    with pytest.raises(errors.KernelError, match=r"packing .* as eights"):
        phisdk.explain("sign", ops.empty(3, place=backend.name))


def test_a_number_is_not_rounded_for_a_narrow_kernel(primitives):
    x = phisdk.tensor([0.125, 0.5], primitives, "float16")
    assert (x * 128_000.0).tolist() == [16_000, 64_000]
    assert phisdk.explain("mul", x, x).key.dtype is x.dtype
