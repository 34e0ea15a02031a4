"""Pretrained models give the CPU's answers."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import phisdk
import phisdk.torch

pytestmark = pytest.mark.models


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def test_distilgpt2_generates_the_same_greedy_tokens():
    name, device = "distilbert/distilgpt2", phisdk.torch.device("sim")
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    prompt = transformers.AutoTokenizer.from_pretrained(name)("A new chip is", return_tensors="pt")
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}
    expected = model.generate(**prompt, **options)
    with phisdk.config(fallback="error"):
        tokens = model.to(device).generate(**prompt.to(device), **options)
    assert tokens.device == device
    assert tokens.tolist() == expected.tolist()


@pytest.fixture
def resnet():
    """The model, an image, and the CPU's logits."""
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    steps = torch.linspace(-1, 1, 224)
    rings = torch.hypot(steps[:, None], steps) * torch.tensor([9, 14, 23]).view(1, 3, 1, 1)
    image = 2 * rings.sin()
    return model, image, model(image).logits


def assert_same_top_five(logits, expected):
    assert logits.topk(5).indices.tolist() == expected.topk(5).indices.tolist()
    torch.testing.assert_close(logits.cpu(), expected, rtol=1e-3, atol=1e-3)


def test_resnet_gives_the_same_top_five(resnet):
    (model, image, expected), device = resnet, phisdk.torch.device("sim")
    with phisdk.config(fallback="error"):
        assert_same_top_five(model.to(device)(image.to(device)).logits, expected)


def test_resnet_convolves_on_the_fixed_function_chip_and_packs_each_weight_once(
    resnet, monkeypatch
):
    from phisdk_sim import xpu

    (model, image, expected), device = resnet, phisdk.torch.device("sim_xpu")
    weights = [m.weight.shape for m in model.modules() if isinstance(m, torch.nn.Conv2d)]
    packed, pack = [], xpu.FILTER_BLOCKS.pack

    def counting_pack(weight):
        if weight.any():  # A plan packs zeros to learn the packed shape.
            packed.append(weight.shape)
        return pack(weight)

    monkeypatch.setitem(vars(xpu.FILTER_BLOCKS), "pack", counting_pack)
    model.to(device)
    for _ in range(2):
        with phisdk.config(fallback="allow"), phisdk.trace() as trace:
            assert_same_top_five(model(image.to(device)).logits, expected)
        assert trace.launches["conv2d"] == len(weights) == 53
        assert not [name for name in trace.fallbacks if "conv" in name]
        assert sorted(packed) == sorted(weights)
