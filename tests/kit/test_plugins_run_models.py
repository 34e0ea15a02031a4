"""The example plugins and the OpenCL plugin are small, and run real models."""

import json
import runpy

import pytest

import phisdk
from phisdk.dispatch.op import OPS
from support.installing import EXAMPLES, command
from support.opencl import require_opencl

MODELS = ["sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50", "distilbert/distilgpt2"]


def backend_of(name):
    (backend,) = runpy.run_path(EXAMPLES / f"phisdk_{name}.py")["phisdk_backends"]()
    return backend


def test_the_memory_only_plugin_is_short_and_has_no_kernel():
    assert len((EXAMPLES / "phisdk_memory_only.py").read_text().splitlines()) <= 40
    assert not backend_of("memory_only").all_kernels()


def test_the_other_registers_just_the_primitives():
    registered = [kernel.op.name for kernel in backend_of("primitives_only").all_kernels()]
    assert sorted(registered) == sorted(op.name for op in OPS.values() if op.primitive)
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
    assert report["fallbacks"] and not report["launches"]


@pytest.fixture(scope="module")
def place(request):
    pytest.importorskip("transformers")
    if request.param == "opencl":
        require_opencl()
    else:
        phisdk.register_backend(backend_of(request.param))
        request.addfinalizer(lambda: phisdk.unregister_backend(request.param))
    return request.param


on_both = pytest.mark.parametrize("place", ["primitives_only", "opencl"], indirect=True)


@pytest.mark.slow
@pytest.mark.models
@on_both
@pytest.mark.parametrize("model", MODELS)
def test_a_model_runs_with_no_fallback(model, place, examples_path):
    report = run_model(model, place, examples_path)
    assert report["matches"] and report["launches"] and not report["fallbacks"]
    assert report["same_tokens"] is (True if "gpt2" in model else None)


def assert_trains_alike(build, place):
    import torch

    import phisdk.torch

    def step(device):
        model, inputs = build()
        optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=1e-3, eps=1e-4)
        loss = model(**{name: value.to(device) for name, value in inputs.items()}).loss
        loss.backward()
        optimizer.step()
        weights = {n: (p.detach().cpu(), p.grad.cpu()) for n, p in model.named_parameters()}
        return loss.item(), weights

    with phisdk.config(fallback="error"), phisdk.trace() as trace:
        actual = step(phisdk.torch.device(place))
    assert trace.launches and not trace.fallbacks
    torch.testing.assert_close(actual, step("cpu"), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "place", ["primitives_only", pytest.param("opencl", marks=pytest.mark.slow)], indirect=True
)
@pytest.mark.parametrize("family", ["gpt2", "resnet"])
def test_a_small_model_trains_with_no_fallback(family, place):
    from support.architectures import build

    def in_training():
        model, inputs = build(family)
        return model.train(family == "resnet"), inputs

    assert_trains_alike(in_training, place)


@pytest.mark.slow
@pytest.mark.models
@on_both
def test_distilgpt2_trains_with_no_fallback(place):
    import torch
    import transformers

    def build():
        tokens = torch.arange(1000, 1008)[None]
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        return model, {"input_ids": tokens, "labels": tokens}

    assert_trains_alike(build, place)
