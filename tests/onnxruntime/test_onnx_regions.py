import gc
import weakref
from types import MappingProxyType

import pytest

plugin = pytest.importorskip("phisdk_onnxruntime")
torch = pytest.importorskip("torch")

import numpy as np
import onnx
import torch.nn.functional as F

import phisdk
import phisdk.torch
from phisdk import errors, graph, ops
from phisdk.dispatch.op import OPS
from phisdk.graph import patterns, recognition
from phisdk.graph.constants import MOST_REBUILDS, STABLE_RUNS
from phisdk.plugin import Sample, Tensor, fused_op
from phisdk.testing.programs import programs
from support.programs import assert_close, compiled, launched, native, randn

PLACE = "onnxruntime"


@pytest.fixture
def device(monkeypatch, tmp_path):
    """The CPU provider with no engines yet. `models` lists what it is asked to compile."""
    monkeypatch.setenv("PHISDK_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    device, models = phisdk.get_device(PLACE), []
    compile_model = device.compile

    def recording(model):
        onnx.checker.check_model(model, full_check=True)
        models.append(model)
        return compile_model(model)

    monkeypatch.setattr(device, "compile", recording)
    monkeypatch.setattr(device, "models", models, raising=False)
    monkeypatch.setattr(device, "graphs", weakref.WeakValueDictionary())
    with phisdk.config(fallback="error"), torch.no_grad():
        yield device


def layer(scope):
    return graph.compile(lambda x: ops.relu(ops.linear(x, scope["weight"])), scope=scope)


def scope_of(weight):
    return graph.Scope({"weight": native([weight], PLACE)[0]})


def input_count(model):
    return len(model.graph.input)


def test_random_programs_are_valid_onnx_and_right(device):
    programs(PLACE)
    for model in device.models:
        read = {name for node in model.graph.node for name in node.input}
        read |= {value.name for value in model.graph.output}
        assert all(node.output[-1] in read and not node.domain for node in model.graph.node)


def test_one_engine_serves_every_length_after_the_second(device):
    (weight,) = randn((4, 6))
    run = layer(scope_of(weight))
    for rows in (2, 3, 4, 5, 6, 2):
        (x,) = randn((rows, 6))
        assert_close(run(*native([x], PLACE)), (x @ weight.T).relu())
    rows, width = device.models[-1].graph.input[0].type.tensor_type.shape.dim
    assert (len(device.models), bool(rows.dim_param), width.dim_value) == (2, True, 6)


def test_a_compiler_of_fixed_shapes_sees_no_symbol(device, monkeypatch):
    monkeypatch.setattr(device, "fixed_shapes", True)
    run = graph.compile(ops.tanh)
    for x in randn((2,), (3,), (4,), (2,)):
        assert_close(run(*native([x], PLACE)), x.tanh())
    shapes = [model.graph.input[0].type.tensor_type.shape for model in device.models]
    assert [shape.dim[0].dim_value for shape in shapes] == [2, 3, 4]


def test_instances_do_not_share_weights(device):
    x, *weights = randn((2, 6), (4, 6), (4, 6))
    scope, tensors = scope_of(weights[0]), native(weights, PLACE)
    run = layer(scope)
    for at in (0, 1, 0, 1):
        scope["weight"] = tensors[at]
        assert_close(run(*native([x], PLACE)), (x @ weights[at].T).relu())
    assert list(map(input_count, device.models)) == [1, 1]


@pytest.mark.parametrize("change", ["written to", "replaced"])
def test_a_weight_is_an_input_only_while_it_keeps_changing(device, change):
    x, *weights = randn((2, 6), *[(4, 6)] * 8)
    scope = scope_of(weights[0])
    run, given = layer(scope), native([x], PLACE)
    for weight in weights:
        if change == "replaced":
            scope["weight"] = native([weight], PLACE)[0]
        else:
            ops.copy_(scope["weight"], phisdk.tensor(weight.numpy()))
        assert_close(run(*given), (x @ weight.T).relu())
    assert list(map(input_count, device.models)) == [1] * (MOST_REBUILDS + 1) + [2]
    for _ in range(STABLE_RUNS + 1):
        assert_close(run(*given), (x @ weights[-1].T).relu())
    assert input_count(device.models[-1]) == 1


def test_a_weight_that_another_library_can_write_is_an_input(device):
    x, weight = randn((2, 6), (4, 6))
    scope = scope_of(weight)
    run, given = layer(scope), native([x], PLACE)
    run(*given)
    outside = np.from_dlpack(scope["weight"])
    for _ in range(2):
        outside *= -1
        weight *= -1
        assert_close(run(*given), (x @ weight.T).relu())


def test_an_engine_is_freed_with_its_weights(device, monkeypatch):
    runs, load = weakref.WeakSet(), device.load
    monkeypatch.setattr(device, "load", lambda *given: runs.add(run := load(*given)) or run)
    x, weight = randn((2, 6), (4, 6))
    scope = scope_of(weight)
    run = layer(scope)
    run(*native([x], PLACE))
    assert len(runs) == 1
    scope["weight"] = None
    gc.collect()
    assert not runs


def test_engines_come_from_disk_only_for_equal_weights(device):
    x, weight, other = randn((2, 6), (4, 6), (4, 6))
    for values, count in [(weight, 1), (weight, 1), (other, 2)]:
        device.graphs.clear()
        assert_close(layer(scope_of(values))(*native([x], PLACE)), (x @ values.T).relu())
        assert len(device.models) == count


@pytest.mark.parametrize("index", [-1, 3])
def test_a_bad_index_raises_and_writes_nothing(device, index):
    table, total = ops.ones((3, 2), place=PLACE), ops.zeros((1, 2), place=PLACE)
    run = graph.compile(lambda i, total: ops.add_(total, ops.embedding(i, table)))
    with pytest.raises(errors.OutOfRangeError, match="out of bounds"):
        run(phisdk.tensor([index], PLACE), total)
    assert total.tolist() == [[0, 0]]


@pytest.mark.parametrize("wrap", [lambda function: function, graph.compile])
def test_where_keeps_the_sign_of_zero(device, wrap):
    def function(mask, x, y, library=ops):
        choices = (x, y), (y, x), (x, 1.0), (-0.0, y)
        return tuple(1 / library.where(mask, *pair) for pair in choices)

    given = (
        torch.tensor([True, False, True]),
        torch.tensor([-0.0, 2, 0]),
        torch.tensor([3, -0.0, 4]),
    )
    assert_close(wrap(function)(*native(given, PLACE)), function(*given, torch))


def test_an_eager_composite_that_indexes_stays_on_the_device(device):
    (x,) = randn((3, 5))
    assert_close(x.to(phisdk.torch.device(PLACE)).roll(2, 1), x.roll(2, 1))


def test_ops_without_a_name_of_their_own_join_the_region(device):
    def function(x, i):
        y = F.group_norm(F.mish(F.hardswish(x)), 2)
        return F.interpolate(y, scale_factor=2.0, mode="bilinear")[i, i]

    phi, (x,), i = phisdk.torch.device(PLACE), randn((2, 4, 3, 3)), torch.tensor([1, -2])
    result, launches = launched(compiled(function), x.to(phi), i.to(phi))
    assert_close(result, function(x, i))
    assert launches == ["region"]


def test_declined_nodes_and_views_cut_a_region_with_their_reason(device, register):
    class Limited(plugin.Provider):
        def supports(self, node):
            return node.op_type in ("Gemm", "Relu")

    backend = phisdk.plugin.Backend("limited", Limited, api=1)
    backend.generate(Limited)
    register(backend)
    (x,) = randn((4, 4))
    run = graph.compile(lambda x: ops.relu(ops.erf(ops.relu(ops.relu(x @ x)[1:]))))
    with phisdk.config(fallback="allow"), graph.explain() as explanation:
        assert_close(run(*native([x], "limited")), (x @ x).relu()[1:].erf().relu())
    assert str(explanation).count("= region(") == 3
    assert "cut before relu: the compiler declines Slice" in str(explanation)
    assert "the compiler declines Erf(float32[3, 4])" in str(explanation)


def test_a_fused_op_becomes_the_vendors_onnx_node(device, register, monkeypatch):
    monkeypatch.setattr(patterns, "PLUGIN_PATTERNS", [])
    monkeypatch.setattr(recognition, "PLUGIN_PATTERNS", patterns.PLUGIN_PATTERNS)

    @fused_op(samples=[Sample((3, 5))])
    def quick_gelu(x: Tensor, alpha: float = 1.702):
        return x * ops.sigmoid(x * alpha)

    class Vendor(plugin.Provider):
        custom_ops = MappingProxyType({"quick_gelu": "com.microsoft.QuickGelu"})

        def supports(self, node):
            return node.domain == "com.microsoft"

    try:
        backend = phisdk.plugin.Backend("vendor", Vendor, api=1)
        backend.generate(Vendor)
        register(backend)
        (x,) = randn((2, 7))
        run = graph.compile(lambda x: ops.sigmoid(1.5 * x) * x)
        assert_close(run(*native([x], "vendor")), x * (1.5 * x).sigmoid())
    finally:
        del OPS["quick_gelu"]


def test_training_follows_the_cpu(device):
    phi, (x,) = phisdk.torch.device(PLACE), randn((5, 6))
    losses = []
    for target in ("cpu", phi):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(6, 4), torch.nn.GELU()).to(target)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run = model if target == "cpu" else compiled(model)
        for _ in range(6):
            with torch.enable_grad():
                loss = run(x.to(target)).square().sum()
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    assert losses[6:] == pytest.approx(losses[:6], rel=1e-4)
