"""The smallest programs on which a recognizer or a fold could change a result."""

import math

import pytest
import torch
import torch.nn.functional as F

import phisdk
from phisdk import errors, graph, ops
from support.programs import compiled, launched, native, randn
from support.torch_device import each

T, NAN, INF = torch.tensor, math.nan, math.inf
ONE, FIRST = T([[1.0]]), T([[1.0], [0.0]])


@pytest.fixture(params=["eager", "compiled"])
def agrees(request, phi, any_place):
    """Asserts that a function gives on each backend what it gives on PyTorch's CPU."""

    def check(function, *inputs, **tolerance):
        run = compiled(function) if request.param == "compiled" else function
        result = run(*(x.to(phi(any_place)) for x in inputs))
        torch.testing.assert_close(result.cpu(), function(*inputs), equal_nan=True, **tolerance)

    return check


@each(
    "weigh",
    integer_scores=lambda x: (x.int() * 1.0).softmax(-1),
    quantized_scores=lambda x: x.bfloat16().float().softmax(-1),
    overflowing_scores=lambda x: (x * 1024 * 128).half().float().softmax(-1),
    quantized_weights=lambda x: x.softmax(-1).bfloat16().float(),
    floored_scores=lambda x: torch.div(x, 2, rounding_mode="floor").softmax(-1),
    float64_mask=lambda x: (x + x.new_full((2,), -1e300, dtype=torch.float64)).softmax(-1).float(),
)
def test_attention_keeps_what_the_user_wrote_between_its_products(agrees, weigh):
    agrees(lambda q, k, v: weigh(q @ k.mT) @ v, ONE, T([[0.9], [0.0]]), FIRST)


@pytest.mark.parametrize("stale", [NAN, INF])
def test_attention_ignores_a_hidden_key(agrees, stale):
    def function(q, k, v, hidden):
        return (q @ k.mT).masked_fill(hidden, -INF).softmax(-1) @ v

    agrees(function, ONE, T([[1.0], [stale]]), FIRST, T([False, True]))


def test_attention_hides_a_key_from_some_rows_only(agrees):
    def function(q, k, v, hidden):
        return (q @ k.mT).masked_fill(hidden, -INF).softmax(-1) @ v

    agrees(function, torch.ones(2, 1), T([[1.0], [NAN]]), FIRST, T([[False, True], [False, False]]))


def test_a_plain_softmax_of_nothing_but_minus_infinity_is_nan(agrees):
    agrees(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, ONE, T([[-INF], [-INF]]), FIRST)


def test_attention_with_a_float32_softmax_is_still_recognised(phi):
    def function(q, k, v):
        return (q @ k.mT * 0.25).softmax(-1, torch.float32).to(v.dtype) @ v

    inputs = [x.half() for x in randn(*[(2, 5, 8)] * 3)]
    result, names = launched(compiled(function), *(x.to(phi("sim")) for x in inputs))
    torch.testing.assert_close(result.cpu(), function(*inputs), rtol=0, atol=4e-3)
    assert names == ["scaled_dot_product_attention"]


def test_a_gate_on_integers_stays_exact(agrees):
    agrees(lambda x, y: x.relu() * y, T([2**24 + 1] * 64), T([3] * 64))


def test_a_cast_by_way_of_out_still_rounds(any_place):
    def attend(q, k, v):
        scores = ops.mul(q @ k.mT, 60000, out=ops.empty((1, 2), "float32", any_place))
        return ops.softmax(scores.astype("float64")) @ v

    def copy(x):
        return ops.copy(x, "bfloat16", out=ops.empty_like(x)) * 2

    # In float32 the two scores are equal.
    inputs = ONE.double(), T([[1], [1 + 1e-8]], dtype=torch.float64), FIRST.double()
    assert graph.compile(attend)(*native(inputs, any_place)).item() == pytest.approx(0.5, rel=1e-6)
    (x,) = native([T([1.001])], any_place)
    assert graph.compile(copy)(x).item() == copy(x).item() == 2


def convolution_and_norm(dtype, weight, variance, gain=1.0, mean=0.0):
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 1, 1, bias=False), torch.nn.BatchNorm2d(1))
    model.eval().requires_grad_(False).to(dtype)
    model[0].weight.fill_(weight)
    model[1].running_var.fill_(variance)
    model[1].running_mean.fill_(mean)
    model[1].weight.fill_(gain)
    return model


@each(
    "case",
    overflow=(torch.float16, [0, 2**-10], {"weight": 256, "variance": 0}),
    underflow=(torch.float16, [0, 2**15], {"weight": 2**-14, "variance": 1, "gain": 2**-12}),
    huge_bias=(torch.float16, [256, 256], {"weight": 1, "variance": 0, "mean": 256}),
    float32=(torch.float32, [0, 2**-120], {"weight": 2.0**124, "variance": 0}),
)
@pytest.mark.parametrize("wrap", [lambda model: model, compiled], ids=["eager", "compiled"])
def test_batch_norm_with_weights_that_cannot_be_folded(phi, any_place, case, wrap):
    dtype, values, parameters = case
    model, x = convolution_and_norm(dtype, **parameters), T(values, dtype=dtype).view(1, 1, 1, 2)
    expected = model(x)
    result = wrap(model.to(phi(any_place)))(x.to(phi(any_place)))
    # With a mean of 256, float32 terms of 80,954 cancel to within their last digit.
    slack = 1e-2 if "mean" in parameters else 0
    torch.testing.assert_close(result.cpu(), expected, rtol=2e-3, atol=slack)


def test_each_batch_norm_is_folded_whenever_its_weights_allow(phi):
    def build():
        pairs = (convolution_and_norm(torch.float16, 1, variance) for variance in (0, 1))
        return torch.nn.Sequential(*pairs)

    model, twin, x = build(), build().to(phi("sim")), T([0, 2**-10]).half().view(1, 1, 1, 2)
    run = compiled(twin)
    for weight, launches in [(1, 2), (256, 3), (2, 2)]:
        for each_model in (model, twin):
            each_model[0][0].weight.fill_(weight)
        result, names = launched(run, x.to(phi("sim")))
        torch.testing.assert_close(result.cpu(), model(x), rtol=2e-3, atol=0)
        assert len(names) == launches


def test_a_bad_index_among_the_weights_raises_on_every_run(any_place):
    table, index, x = native([T([1.0, 2.0]), T([5]), T([0.0])], any_place)
    run = graph.compile(lambda x: x + ops.index_select(table, 0, index))
    for _ in range(3):
        with pytest.raises(errors.OutOfRangeError):
            run(x).tolist()


def test_inputs_over_one_host_array_see_each_others_writes():
    def function(a, b):
        ops.add_(a, 1)
        return b * 2 + a

    array = torch.zeros(4).numpy()
    a, b = phisdk.from_numpy(array[:3]), phisdk.from_numpy(array[1:])
    assert graph.compile(function)(a, b).tolist() == [3, 3, 1]


def test_a_wider_view_of_an_unaligned_input_is_refused(phi):
    x = torch.arange(9, dtype=torch.int16, device=phi("sim"))
    run = compiled(lambda x: x.view(torch.int32) + 1)
    assert run(x[2:6]).tolist() == (x.cpu()[2:6].view(torch.int32) + 1).tolist()
    with pytest.raises((RuntimeError, errors.InvalidArgumentError), match=r"aligned|divisible"):
        run(x[1:5])


def test_autocast_rounds_the_mask_of_attention(phi, any_place):
    def function(q, mask):
        with torch.autocast(q.device.type, torch.bfloat16):
            return F.scaled_dot_product_attention(q, q, q, mask)

    inputs = torch.ones(2, 2, 8), torch.full((2, 2), torch.finfo(torch.float32).min)
    result = compiled(function)(*(x.to(phi(any_place)) for x in inputs))
    torch.testing.assert_close(result.cpu(), function(*inputs))
