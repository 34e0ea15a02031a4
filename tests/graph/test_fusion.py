import math

import pytest
import torch
import torch.nn.functional as F

import phisdk
from phisdk import graph, ops
from phisdk.graph.indexing import recast
from support.programs import assert_close, compiled, launched, native, randn


def rms_norm(x, weight):
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def rotary(x, cos, sin):
    x = x.transpose(1, 2)
    return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin


def half_rotary(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def attention(q, k, v):
    return (q @ k.mT / math.sqrt(8)).softmax(-1) @ v


def repeated_heads(q, k, v):
    k, v = (x[:, :, None].expand(2, 2, 2, 5, 8).reshape(2, 4, 5, 8) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v)


HEADS = (2, 4, 5, 8)
ONE_LAUNCH = {
    "chain": (lambda x, y: (x * y + 1).tanh().mT.sigmoid() - 2, [(3, 5), (5,)], "fused"),
    "through a reshape": (lambda x, y: (x + y).view(6, 4).exp(), [(2, 3, 4), (4,)], "fused"),
    "rows": (lambda x, y: (x * y).softmax(-1) * y + 1, [(3, 5), (5,)], "fused"),
    "residual norm": (lambda x, y, w: (x + y, rms_norm(x + y, w)), [(3, 8)] * 2 + [(8,)], "fused"),
    "epilogue": (lambda x, w, r: F.gelu(x @ w) + r, [(2, 3, 8), (8, 4), (3, 4)], None),
    "matrix epilogue": (lambda x, w, r: F.gelu(x @ w) + r, [(3, 8), (8, 4), (4,)], "fused_matmul"),
    "rotary": (rotary, [(2, 5, 4, 8), (5, 8), (5, 8)], "fused"),
    "gated": (lambda x: x[:, :4] * x[:, :4].sigmoid() * x[:, 4:], [(3, 8)], "fused"),
    "attention": (attention, [HEADS] * 3, "scaled_dot_product_attention"),
    "shared heads": (repeated_heads, [HEADS, *[(2, 2, 5, 8)] * 2], "scaled_dot_product_attention"),
}  # fmt: skip


@pytest.mark.parametrize("name", ONE_LAUNCH)
def test_one_launch(phi, name):
    function, shapes, kernel = ONE_LAUNCH[name]
    inputs = randn(*shapes)
    result, names = launched(compiled(function), *(x.to(phi("sim")) for x in inputs))
    assert_close(result, function(*inputs))
    assert names == [kernel] if kernel else len(names) <= 2


@pytest.mark.parametrize(
    ("function", "shapes", "kernel"),
    [
        (rms_norm, [(3, 8), (8,)], "rms_norm"),
        (half_rotary, [HEADS, (5, 4), (5, 4)], "rotary"),
        (lambda gate, up: F.silu(gate) * up, [(3, 8)] * 2, "gated"),
        (attention, [(1, 2, 5, 16)] * 3, "scaled_dot_product_attention"),
    ],
)
def test_spelled_out_forms_reach_written_kernels(function, shapes, kernel):
    pytest.importorskip("triton")
    inputs = randn(*shapes)
    result, names = launched(compiled(function, options={"place": "gpu_interp"}), *inputs)
    assert_close(result, function(*inputs))
    assert names == [kernel]


@pytest.mark.parametrize("form", ["add", "masked_fill"])
def test_recognised_attention_keeps_nan_for_a_row_with_nothing_to_see(phi, form):
    def function(q, k, v, hidden):
        scores = q @ k.mT * 0.5
        if form == "add":
            return (scores + torch.where(hidden, -math.inf, 0.0)).softmax(-1) @ v
        return scores.masked_fill(hidden, -math.inf).softmax(-1) @ v

    inputs = [*randn(HEADS, HEADS, HEADS), torch.ones(5, 5, dtype=torch.bool).triu()]
    result, names = launched(compiled(function), *(x.to(phi("sim")) for x in inputs))
    assert "scaled_dot_product_attention" in names
    assert_close(result, function(*inputs))


def test_intermediates_stay_in_float32_unless_a_cast_is_asked_for():
    x = ops.full((4,), 2048, "float16", "sim")
    assert graph.compile(lambda x: (x + 1) - x)(x).tolist() == [1] * 4
    assert graph.compile(lambda x: x * x / x)(x).tolist() == [2048] * 4
    wide = x.astype("float32")
    assert graph.compile(lambda x: (x + 1).astype("float16") - x)(wide).tolist() == [0] * 4
    assert graph.compile(lambda x: x / 20480 == 0.1)(x).tolist() == [True] * 4


def test_batch_norm_folds_into_convolution_and_follows_its_statistics(phi):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)).eval()
    twin = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)).eval()
    run, (x,) = compiled(twin.to(phi("sim"))), randn((2, 3, 6, 6))
    with torch.no_grad():
        for changed in (model[1].running_var, model[1].bias, model[0].weight):
            changed += torch.rand_like(changed)
            for name, value in model.state_dict().items():
                if not torch.equal(twin.state_dict()[name].cpu(), value):
                    twin.state_dict()[name].copy_(value)
            result, names = launched(run, x.to(phi("sim")))
            assert_close(result, model(x))
            assert names == ["conv2d"]


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimizer_step_takes_few_launches_a_parameter(phi, foreach):
    def trained(device, wrap):
        parameters = [x.to(device).requires_grad_() for x in randn((3, 4), (5,))]
        step = wrap(torch.optim.AdamW(parameters, 0.1, foreach=foreach).step)
        for seed in range(3):
            for parameter, grad in zip(parameters, randn((3, 4), (5,), seed=seed), strict=True):
                parameter.grad = grad.to(device)
            with phisdk.trace() as trace:
                step()
        return parameters, trace.launches_by_place[phisdk.Place("sim")]

    parameters, launches = trained(phi("sim"), compiled)
    assert_close(parameters, trained("cpu", lambda step: step)[0])
    assert 0 < launches <= 3 * len(parameters)


def test_updates_in_place_fuse_with_what_they_compute(any_place):
    def update(x, velocity, grad):
        old = ops.clone(x)
        ops.copy_(velocity, velocity * 0.9 + grad + x)
        ops.sub_(x, velocity * 0.1)
        return old + velocity

    x, velocity, grad = inputs = randn((70, 40), (70, 40), (40,))
    given = native(inputs, any_place)
    result, names = launched(graph.compile(update), *given)
    velocity = velocity * 0.9 + grad + x
    assert_close([result, *given[:2]], [x + velocity, x - velocity * 0.1, velocity])
    assert names == ["copy", "fused"] or any_place == "sim_xpu"


def test_a_cache_is_written_in_place(phi):
    def write(cache, position, value):
        cache.index_copy_(0, position, value)
        return cache.sum(0)

    cache, value = randn((9, 4), (1, 4))
    given = [x.to(phi("sim")) for x in (cache, torch.tensor([3]), value)]
    result, names = launched(compiled(write), *given)
    assert_close([result, given[0]], [write(cache, torch.tensor([3]), value), cache])
    assert "copy" not in names


def test_recast_reaches_the_same_positions_or_declines():
    own = torch.arange(48).view(2, 4, 6)
    other = torch.arange(96).view(6, 2, 8)[..., ::2].permute(1, 2, 0)
    views = [own[:, 1:3], own.mT[1], own.view(2, 2, 2, 6)[..., 3:], own[1, 2, None].expand(3, 6)]
    for view in views:
        where = view.shape, view.stride(), view.storage_offset()
        strides, offset = recast(*where, own.shape, own.stride(), other.stride())
        assert torch.equal(other.as_strided(view.shape, strides, offset), other.flatten()[view])
    assert recast((8, 6), (6, 1), 0, own.shape, own.stride(), (5, 1, 9)) is None


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_float8_round_trip_rounds(phi, any_place, dtype):
    def quantized(x):
        return (x * 30).to(dtype).float() + 1

    (x,) = randn((50,))
    assert_close(compiled(quantized)(x.to(phi(any_place))), quantized(x), 1e-6)
