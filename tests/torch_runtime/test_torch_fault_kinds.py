"""The 22 ways that device backends really fail, through PyTorch."""

import json
import math
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import phisdk
import phisdk.torch
from support.torch_device import assert_like_cpu, each, noise, run_python

NAN, INF = math.nan, math.inf


@pytest.fixture(params=["cpu", "sim", "sim by fallback"])
def device(request):
    place, _, forced = request.param.partition(" ")
    settings = {"fallback": "allow", "force_fallback": "*"} if forced else {"fallback": "error"}
    with phisdk.config(**settings):
        yield phisdk.torch.device(place)


@pytest.fixture
def on(device):
    return lambda values, dtype=None: torch.tensor(values, dtype=dtype, device=device)


def test_01_strided_write(on):
    base = on([[0.0, 1, 2], [3, 4, 5]])
    assert base.t().add_(on([10.0, 20])).stride() == (1, 3)
    torch.neg(on([1.0, 2]), out=base[:, 1])
    assert base.tolist() == [[10, -1, 12], [23, -2, 25]]
    base[:, ::2].uniform_(100, 101)
    assert base.floor().tolist() == [[100, -1, 100], [100, -2, 100]]


@each("options", plain={"foreach": False}, foreach={"foreach": True}, fused={"fused": True})
def test_01_an_optimizer_updates_a_transposed_parameter(on, options):
    weight = nn.Parameter(on([[0.0, 1, 2], [3, 4, 5]]).t())
    weight.grad = on([[1.0, -1], [1, -1], [-1, 1]])
    torch.optim.Adam([weight], lr=1, eps=0, **options).step()
    assert (weight.round().tolist(), weight.stride()) == ([[-1, 4], [0, 5], [3, 4]], (1, 3))


def test_02_strided_or_offset_read(on):
    x = on([1, 2, 3, 4, 5])
    assert (x[::2].sum().item(), x[1:2].expand(3).sum().item()) == (9, 6)
    assert (on([True, True]) & on([True, False])[1]).tolist() == [False, False]
    assert on([0, 1, 2, 3], torch.uint8)[1:].float().tolist() == [1, 2, 3]


def test_03_layout(device):
    def program(device):
        x = noise(2, 3, 4, 5).to(device, memory_format=torch.channels_last).requires_grad_()
        norm = nn.BatchNorm2d(3).to(device)
        y = norm(x)
        y.backward(noise(2, 3, 4, 5, seed=1).to(device))
        return y, y.stride(), x.grad, norm.weight.grad, norm.bias.grad, norm.running_var

    assert_like_cpu(program, device)


def test_04_aliasing(on, device):
    base = on([0, 0, 0, 0])
    clone = base.clone()
    base[1:3] += 1
    assert (base.tolist(), clone.tolist()) == ([0, 1, 1, 0], [0] * 4)
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
    model[1].weight = model[0].weight
    assert model.to(device)[0].weight is model[1].weight


def test_05_write_back(on):
    statistics = on([[0.0, 1.0], [0.0, 1.0]])
    x = on([[1.0, 10.0], [3.0, 30.0]])
    F.batch_norm(x, statistics[:, 0], statistics[:, 1], training=True, momentum=0.5)
    assert statistics.tolist() == [[1, 1.5], [10, 100.5]]
    torch._foreach_add_([x[0], x[1, 1:]], 1)
    assert x.tolist() == [[2, 11], [3, 31]]
    with phisdk.config(fallback="allow"):
        x[:, 1].nextafter_(on(INF))
    assert (x > on([[2, 11], [3, 31]])).tolist() == [[False, True], [False, True]]


def test_06_results_return_to_the_device(on, device):
    result = 2 // on([1, 2])
    assert (result.device, result.tolist()) == (device, [2, 1])
    with pytest.raises(phisdk.errors.UnavailableError):
        phisdk.torch.device("absent")


def test_06_fallbacks_are_counted_explained_and_can_be_forbidden(on, device):
    x = on([[2.0, 0], [0, 3]])
    with phisdk.config(fallback="allow"), phisdk.trace() as trace:
        assert torch.linalg.eigvalsh(x).device == device
    assert trace.fallbacks["aten._linalg_eigh"] == 1
    assert "no lowering" in trace.reasons["aten._linalg_eigh"]
    with phisdk.config(fallback="error"), pytest.raises(phisdk.errors.FallbackError):
        torch.linalg.eigvalsh(x)


def test_07_empty_and_zero_dimensional(on):
    nothing = on([])
    assert nothing.cumsum(0).shape == (0,)
    assert (nothing.sum().item(), nothing.all().item()) == (0, True)
    assert math.isnan(nothing.mean().item())
    assert (nothing.view(2, 0) @ nothing.view(0, 3)).tolist() == [[0] * 3] * 2
    assert on([1.0, 2]).scatter(0, on([], torch.int64), nothing).tolist() == [1, 2]
    assert on(3.0).softmax(0).item() == 1


def test_08_type_promotion(on):
    torch.testing.assert_close(on([0]).clamp(min=0.1).cpu(), torch.tensor([0.1]))
    assert (on([3], torch.bfloat16) * 0.5).dtype is torch.bfloat16
    assert (on([3], torch.bfloat16) * torch.tensor(0.5)).dtype is torch.bfloat16


def test_09_integers_stay_exact(on):
    assert on([-(2**24) - 1], torch.int32).abs().item() == 2**24 + 1
    assert on([-(2**53) - 1]).abs().item() == (on([0]) + (2**53 + 1)).item() == 2**53 + 1
    assert on([0]).fill_(2**53 + 1).item() == 2**53 + 1


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32], ids=str)
def test_10_division_sign(on, dtype):
    x, y = on([-7], dtype), on([2], dtype)
    assert ((x // y).item(), (x % y).item()) == (-4, 1)
    assert (x.div(y, rounding_mode="trunc").item(), x.fmod(y).item()) == (-3, -1)


def test_11_nan_ordering(on):
    x = on([1, NAN, 3])
    assert math.isnan(x.max().item())
    assert (x.argmax().item(), x.sort().indices.tolist()) == (1, [0, 2, 1])
    for result in (x.maximum(on(2.0)), x.clamp(0, 2), x.relu()):
        assert result.isnan().tolist() == [False, True, False]


def test_12_stable_formulas(on):
    assert F.gelu(on([12.0]), approximate="tanh").item() == 12
    expected = [1 / (1 + math.e), 1 / (1 + 1 / math.e)]
    assert on([1000.0, 1001]).softmax(0).tolist() == pytest.approx(expected)
    assert on([-INF, -INF]).softmax(0).isnan().all()
    for training in (False, True):
        x = on([[[[1.0] * 16] * 2]]).requires_grad_(training)
        attended = F.scaled_dot_product_attention(x, x, x, on([[True, True], [False, False]]))
        assert attended[0, 0, :, 0].tolist() == [1, 0]


def test_13_wide_accumulation(on, device):
    assert on([True] * 128).cumsum(0)[-1].item() == 128
    assert on([1] * 4096, torch.bfloat16).sum().item() == 4096
    assert on([300, -300], torch.float16).norm().item() == 424.25
    identity = torch.eye(32, device=device)
    assert (identity * (1 + 2**-12) @ identity)[0, 0].item() == 1 + 2**-12


def test_14_duplicate_indices(on):
    assert on([0.0, 0]).index_put_((on([0, 0]),), on(1.0), accumulate=True).tolist() == [2, 0]
    table = on([[5.0], [6.0]]).requires_grad_()
    F.embedding(on([1, 1]), table).sum().backward()
    assert table.grad.tolist() == [[0], [2]]


@each(
    "call",
    index=lambda on: on([1, 2])[on([2])],
    embedding=lambda on: F.embedding(on([-1]), on([[1.0]])),
    dot=lambda on: on([1.0, 2]).dot(on([1.0, 2, 3])),
    division=lambda on: on([1]) // on([0]),
    expanded=lambda on: on([1]).expand(2).add_(1),
    overlap=lambda on: (x := on([1, 2, 3]))[1:].add_(x[:-1]),
)
def test_15_validation(on, call):
    with pytest.raises((RuntimeError, IndexError)) as expected:
        call(torch.tensor)
    with pytest.raises(expected.type):
        call(on).cpu()
    assert (on([1]) + 1).item() == 2


def test_16_a_batch_past_65535(device):
    x = torch.ones(65_536, 1, 2, device=device)
    assert (x.softmax(-1) @ x.mT).sum().item() == 65_536


@pytest.mark.parametrize("place", ["cpu", pytest.param("sim", marks=pytest.mark.slow)])
def test_16_a_view_past_element_two_to_the_31(place):
    ends = torch.empty(2**31 + 2, dtype=torch.int8, device=phisdk.torch.device(place))
    ends = ends[:: 2**31 + 1].copy_(torch.tensor([1, 2]))
    assert (ends.add_(1).tolist(), ends[1].item()) == ([2, 3], 3)
    del ends
    phisdk.empty_cache(place)


def test_17_block_tails(on):
    assert on([0.0, *range(20, 0, -1), 0])[1:-1].argmin().item() == 19
    assert on([9.0, -3, -1, -2, 9])[1:-1].max().item() == -1


def test_18_no_hidden_mutation(device):
    def program(device):
        total, x = torch.zeros(37, device=device), noise(3, 37).to(device).requires_grad_()
        sums = [total.add_(x[0].detach()).clone() for _ in range(2)]
        probabilities = x.softmax(1)
        F.cross_entropy(probabilities, torch.tensor([0, 5, 36], device=device)).backward()
        return sums, x, probabilities, x.grad

    assert_like_cpu(program, device)
    y = torch.ones(2, device=device, requires_grad=True).exp()
    y.detach()[0].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("size", [4, 100_000])
def test_19_transfers(device, size):
    uploads = [torch.full((size,), n).to(device, non_blocking=True) for n in (1.0, 2.0, 3.0)]
    litter = [torch.full((size,), -1.0) for _ in uploads]
    other = phisdk.torch.device("sim:1")
    with phisdk.trace() as trace, phisdk.config(force_fallback=[]):
        crossed = [upload.to(other, non_blocking=True) * 2 for upload in uploads]
    assert set(map(str, trace.launches_by_place)) == {"sim:1"}
    assert [x.to("cpu", non_blocking=True).mean().item() for x in crossed] == [2, 4, 6]
    assert all((x == -1).all() for x in litter)


def test_20_no_stale_state(on):
    x = on([-1.0])
    assert [x.clamp(min=low).item() * 2**24 for low in (0.0, 2**-24, 0)] == [0, 1, 0]
    assert [(on([1]) + n).dtype for n in (1, 1.0, True)] == [torch.int64, torch.float, torch.int64]
    square = on([[1, 2], [3, 4]])
    assert [(square + 0).tolist(), (square.t_() + 0).tolist()] == [
        [[1, 2], [3, 4]],
        [[1, 3], [2, 4]],
    ]


def test_21_options_and_flags_are_honoured(on):
    assert F.adaptive_avg_pool1d(on([[1.0, 2, 3, 4, 5]]), 3).tolist() == [[1.5, 3, 4.5]]
    with phisdk.config(fallback="allow"):
        z = on([[1 + 2j]])
        assert ((z.conj() @ z).item(), (z.conj().imag + 0).item()) == (5, -2)


def test_22_plugin_loading(tmp_path):
    declares = """
from phisdk.plugin import Backend, HostDevice, hookimpl
class Busy(HostDevice):
    def __init__(self, index): raise OSError("held by another process")
@hookimpl
def phisdk_backends(): return [Backend({!r}, Busy, api={})]
"""
    plugins = {
        "broken": "raise OSError('libacme.so is missing')",
        "skewed": declares.format("skewed", 7),
        "busy": declares.format("busy", 1),
    }
    for name, source in plugins.items():
        (tmp_path / f"plug_{name}.py").write_text(source)
        (info := tmp_path / f"plug_{name}-1.2.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: plug_{name}\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(f"[phisdk]\n{name} = plug_{name}\n")
    use_each = """
        import json, torch, phisdk.torch
        def use(place):
            try:
                return torch.ones(2, device=phisdk.torch.device(place)).sum().item()
            except phisdk.PhiError as error:
                return str(error)
        print(json.dumps([use(place) for place in ("broken", "skewed", "busy", "cpu", "sim")]))
    """
    printed = run_python(use_each, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    broken, skewed, busy, *working = json.loads(printed)
    assert "plug_broken 1.2" in broken and "libacme.so is missing" in broken
    assert "API 7, and this phisdk has API 1" in skewed
    assert "held by another process" in busy
    assert working == [2, 2]
