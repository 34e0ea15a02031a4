"""Pretrained models on ONNX Runtime's CPU provider."""

import copy
import json

import pytest

plugin = pytest.importorskip("phisdk_onnxruntime")
transformers = pytest.importorskip("transformers")

import torch

import phisdk.torch
from support.installing import command, python
from support.programs import assert_close, compiled, launched

pytestmark = [pytest.mark.slow, pytest.mark.models]

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
VISION = ["microsoft/resnet-50", "google/vit-base-patch16-224"]


def example(name, step):
    """Each step has another length, image size or batch."""
    if name == MINILM:
        return torch.randint(1000, (1, 20 + step))
    if "resnet" in name:
        return torch.randn(1, 3, 64, 64 + 8 * step)
    return torch.randn(1, 3, 32, 48 + 16 * step)


@pytest.mark.parametrize("name", [MINILM, *VISION])
@torch.no_grad()
def test_a_model_is_one_region_and_stays_right(name):
    torch.compiler.reset()
    torch.manual_seed(0)
    device = phisdk.torch.device("onnxruntime")
    first = transformers.AutoModel.from_pretrained(name).eval()
    second = copy.deepcopy(first)
    for parameter in second.parameters():
        parameter.mul_(0.97)
    instances = [copy.deepcopy(model).to(device) for model in (first, second)]
    options = {"interpolate_pos_encoding": True} if "vit" in name else {}

    def check(instance, reference, x, **options):
        output, launches = launched(lambda: compiled(instance)(x.to(device), **options))
        assert_close(output.pooler_output, reference(x, **options).pooler_output)
        return launches

    x = example(name, 0) if name == MINILM else torch.randn(1, 3, 224, 224)
    for instance, reference in [*zip(instances, (first, second), strict=True)] * 2:
        assert check(instance, reference, x) == ["region"]
    instances[0].load_state_dict(second.state_dict())
    assert check(instances[0], second, x) == ["region"]
    for step in range(20):
        assert check(instances[0], second, example(name, step), **options) == ["region"]


GENERATE = """
import json, torch, transformers, phisdk.torch
from phisdk_onnxruntime import Provider

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
prompt = transformers.AutoTokenizer.from_pretrained(name)("Once upon a time", return_tensors="pt")
options = {"max_new_tokens": 12, "do_sample": False}
expected = model.generate(**prompt, **options).tolist()

tokens, compiled_at, compile_model = [], [], Provider.compile
Provider.compile = lambda *given: compiled_at.append(len(tokens)) or compile_model(*given)

class Streamer:
    put, end = tokens.append, tokens.copy

device = phisdk.torch.device("onnxruntime")
model.to(device).forward = torch.compile(model.forward, backend="phisdk")
got = model.generate(**prompt.to(device), **options, streamer=Streamer).tolist()
print(json.dumps({"same": got == expected, "compiled_at": compiled_at}))
"""


def test_decoding_stops_compiling_and_a_second_process_never_starts(tmp_path, monkeypatch):
    monkeypatch.setenv("PHISDK_CACHE_DIR", str(tmp_path))
    reports = []
    for _ in range(2):
        done = python("-c", GENERATE)
        assert done.returncode == 0, done.stderr
        reports.append(json.loads(done.stdout))
    assert reports[0]["same"] and reports[1]["same"]
    # The streamer is given the prompt first, so 3 means "while making the third token".
    assert 0 < max(reports[0]["compiled_at"]) <= 3, reports[0]
    assert reports[1]["compiled_at"] == []


@pytest.mark.parametrize("name", [MINILM, *VISION])
def test_a_limited_provider_is_right_and_explains_its_cuts(name, monkeypatch):
    monkeypatch.setenv("PHISDK_ONNXRUNTIME_OPS", "Add Conv Gemm MatMul Relu")
    done = command("run", name, "--place", "onnxruntime", "--explain")
    assert done.returncode == 0, done.stdout + done.stderr
    text = " ".join(done.stdout.split())
    assert text.count("= region(") > 1
    assert "the compiler declines" in text
