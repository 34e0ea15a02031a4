"""The numerics check finds a planted fault, and leaves a script that shows it."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import phisdk
from phisdk import ops
from phisdk.plugin import DataLayout, host_view, scalar
from phisdk.tools import check_numerics
from support.plugins import toy, view

X = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)


@pytest.fixture(autouse=True)
def _quiet_fallback():
    with phisdk.config(fallback="allow"):
        yield


def exit_code(script):
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(script)
    return ended.value.code


def test_a_sound_backend_agrees_and_nothing_is_saved(tmp_path):
    with check_numerics(tmp_path / "again.py") as numerics:
        x = phisdk.tensor(X, "sim")
        x += ops.softmax(x @ x.mT) @ x
        ops.scatter_(x, 1, phisdk.tensor([[0]] * 4, "sim"), ops.ones((4, 1), place="sim"), True)
    assert numerics.ok and numerics.checked >= 8
    assert not list(tmp_path.iterdir())


def test_the_first_fault_is_named_and_its_reproducer_passes_once_it_is_mended(register, tmp_path):
    backend, mended = register(toy()), []

    @backend.kernel(ops.neg, layout=DataLayout.ANY)
    def forgets_the_offset(ctx, out, x):
        view(out)[...] = -host_view(x.handle, x.meta, x.offset * len(mended))

    backend.kernel(ops.exp)(lambda ctx, out, x: view(out).fill(0))
    with check_numerics(tmp_path / "again.py") as numerics:
        x = ops.neg(phisdk.tensor(X, "toy", "bfloat16"))
        ops.exp(ops.neg(x.mT[1:]))
    first = numerics.first
    assert (first.op, first.kernel, first.module) == ("neg", "forgets_the_offset", "")
    assert first.code == "ops.exp(ops.neg(x.mT[1:]))" and first.source.startswith(__file__)
    assert "strides (1, 6)" in first.call and numerics.as_json()["first"]["op"] == "neg"
    assert exit_code(first.reproducer) == 1
    mended.append(True)
    assert exit_code(first.reproducer) == 0


def test_a_fault_in_an_update_is_reproduced_from_the_values_before_it(register, tmp_path):
    @register(toy()).kernel(ops.add)
    def clears_first(ctx, out, x, y):
        view(out).fill(0)
        view(out)[...] = view(x) + view(y)

    with check_numerics(tmp_path / "again.py") as numerics:
        x = phisdk.tensor(X, "toy") + 1
        assert numerics.ok
        x += 1
    assert numerics.first.code == "x += 1"
    assert exit_code(numerics.first.reproducer) == 1


def test_a_kernel_that_spoils_its_input_is_blamed(register):
    @register(toy()).kernel(ops.neg)
    def spoils(ctx, out, x):
        view(out)[...] = np.negative(view(x), out=view(x))

    with check_numerics() as numerics:
        ops.neg(phisdk.tensor(X, "toy"))
    assert "changed x" in numerics.first.difference


def test_a_fused_expression_is_reproduced(register, tmp_path):
    @register(toy()).formulas(supports=lambda ctx: ctx.op.name == "fused")
    def build(ctx):
        return lambda out, *inputs: view(out).fill(0)

    with check_numerics(tmp_path / "again.py") as numerics:
        ops.fused(lambda x, k: scalar.sum(x * k + 1), phisdk.tensor(X, "toy"), 0.5, axes=(1,))
    assert numerics.first.op == "fused"
    assert exit_code(numerics.first.reproducer) == 1


def test_a_product_with_an_epilogue_is_reproduced(register, tmp_path):
    floor = [-1]

    @register(toy()).kernel(ops.fused_matmul)
    def fused_matmul(ctx, out, a, b, bias, operands, *, body):
        view(out)[...] = np.maximum(view(a) @ view(b), floor[0]) + view(operands[0])

    x = phisdk.tensor(X, "toy")
    with check_numerics(tmp_path / "again.py") as numerics:
        ops.fused_matmul(x, x.mT, None, [x[:, :4]], lambda p, y: scalar.maximum(p, 0) + y)
    assert exit_code(numerics.first.reproducer) == 1
    floor[0] = 0
    assert exit_code(numerics.first.reproducer) == 0


@pytest.mark.parametrize(
    ("declared", "given", "agrees"),
    [({}, None, False), ({"neg": (0.1, 0)}, None, True), ({}, (0.1, 0), True)],
)
def test_tolerances(declared, given, agrees, register):
    @register(toy(tolerances=declared)).kernel(ops.neg)
    def rough(ctx, out, x):
        view(out)[...] = view(x) * -1.01

    with check_numerics(tolerance=given) as numerics:
        ops.neg(phisdk.tensor(X * 1e-9, "toy"))
    assert numerics.ok == agrees


@pytest.mark.parametrize(
    "options", [{"reproducer": "x.txt"}, {"reproducer": "no/such/x.py"}, {"tolerance": 0.1}]
)
def test_bad_options_are_refused_before_the_model_runs(options):
    with pytest.raises(phisdk.errors.InvalidArgumentError), check_numerics(**options):
        pytest.fail("the block ran")


@pytest.fixture(scope="module")
def planted():
    """A device whose layer norm gets `eps` wrong for one chosen weight, and that choice."""
    pytest.importorskip("transformers")
    import phisdk.torch

    backend, victims = toy("planted"), []

    @backend.kernel(ops.layer_norm, dtypes=["float32"])
    def layer_norm(ctx, out, x, weight, bias, *, eps):
        eps = 1e-2 if any(weight.handle is victim for victim in victims) else eps
        centred = view(x) - view(x).mean(1, keepdims=True)
        scaled = centred / np.sqrt((centred**2).mean(1, keepdims=True) + eps)
        view(out)[...] = scaled * view(weight) + view(bias)

    phisdk.register_backend(backend)
    yield phisdk.torch.device("planted"), victims
    phisdk.unregister_backend("planted")


def test_a_fault_in_the_backward_pass_is_found(register):
    torch = pytest.importorskip("torch")
    import phisdk.torch

    register(toy("backwards")).kernel(ops.cos)(lambda ctx, out, x: view(out).fill(0))
    x = torch.ones(3, device=phisdk.torch.device("backwards"), requires_grad=True)
    with check_numerics() as numerics:
        x.sin().sum().backward()
    assert (numerics.first.op, numerics.first.code) == ("cos", "x.sin().sum().backward()")


def small_gpt2():
    from support.architectures import build

    return build("gpt2")


def distilgpt2():
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return model, {"input_ids": torch.arange(1000, 1008)[None]}


@pytest.mark.parametrize(
    "build", [small_gpt2, pytest.param(distilgpt2, marks=[pytest.mark.slow, pytest.mark.models])]
)
def test_the_planted_op_is_found_inside_a_model(build, planted, tmp_path):
    import torch

    (device, victims), (model, inputs) = planted, build()
    model.to(device)
    victims.append(phisdk.torch.unwrap(model.transformer.h[1].ln_2.weight.data).handle)
    with torch.no_grad(), check_numerics(tmp_path / "again.py") as numerics:
        model(**{name: value.to(device) for name, value in inputs.items()})
    first = numerics.first
    assert (first.op, first.module) == ("layer_norm", "transformer.h.1.ln_2 (LayerNorm)")
    path, line = first.source.rsplit(":", 1)
    assert path == sys.modules[type(model).__module__].__file__
    assert "self.ln_2(" in Path(path).read_text().splitlines()[int(line) - 1]
    assert numerics.checked > 20 and Path(first.reproducer).with_suffix(".npz").exists()
