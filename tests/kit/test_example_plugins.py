"""The example plugins run real models."""

import json
import runpy

import pytest

import phisdk
from phisdk.dispatch.op import OPS
from support.installing import EXAMPLES, command


def backend_of(name):
    (backend,) = runpy.run_path(EXAMPLES / f"phisdk_{name}.py")["phisdk_backends"]()
    return backend


def test_the_memory_only_plugin_is_short_and_has_no_kernel():
    assert len((EXAMPLES / "phisdk_memory_only.py").read_text().splitlines()) <= 40
    assert not backend_of("memory_only").all_kernels()


def test_the_other_registers_just_the_primitives():
    registered = [kernel.op for kernel in backend_of("primitives_only").all_kernels()]
    assert sorted(registered, key=str) == sorted(
        (op for op in OPS.values() if op.primitive), key=str
    )
    assert len(registered) <= 30


def run_model(model, place, path):
    pytest.importorskip("transformers")
    done = command("run", model, "--place", place, "--json", path=path)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
@pytest.mark.models
def test_memory_alone_runs_distilgpt2_by_fallback(examples_path):
    report = run_model("distilbert/distilgpt2", "memory_only", examples_path)
    assert report["matches"] and report["same_tokens"]
    assert report["fallbacks"]["matmul"] and not report["launches"]


@pytest.mark.slow
@pytest.mark.models
@pytest.mark.parametrize(
    "model",
    ["sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50", "distilbert/distilgpt2"],
)
def test_the_primitives_run_a_model_with_no_fallback(model, examples_path):
    report = run_model(model, "primitives_only", examples_path)
    assert report["matches"] and report["launches"] and not report["fallbacks"]


@pytest.fixture(scope="module")
def primitives_device():
    pytest.importorskip("transformers")
    import phisdk.torch

    backend = phisdk.register_backend(backend_of("primitives_only"))
    yield phisdk.torch.device(backend.name)
    phisdk.unregister_backend(backend.name)


def assert_trains_alike(build, device):
    import torch

    def step(where):
        model, inputs = build()
        optimizer = torch.optim.AdamW(model.to(where).parameters(), lr=1e-3, eps=1e-4)
        loss = model(**{name: value.to(where) for name, value in inputs.items()}).loss
        loss.backward()
        optimizer.step()
        return loss.item(), {
            n: (p.detach().cpu(), p.grad.cpu()) for n, p in model.named_parameters()
        }

    with phisdk.config(fallback="error"):
        actual = step(device)
    torch.testing.assert_close(actual, step("cpu"), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "resnet"])
def test_the_primitives_train_a_small_model_with_no_fallback(family, primitives_device):
    from support.architectures import build

    def in_training():
        model, inputs = build(family)
        return model.train(family == "resnet"), inputs

    assert_trains_alike(in_training, primitives_device)


@pytest.mark.slow
@pytest.mark.models
def test_the_primitives_train_distilgpt2_with_no_fallback(primitives_device):
    import torch
    import transformers

    def build():
        tokens = torch.arange(1000, 1008)[None]
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        return model, {"input_ids": tokens, "labels": tokens}

    assert_trains_alike(build, primitives_device)
