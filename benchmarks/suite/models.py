"""Models of the published sizes with random weights, so that nothing is downloaded."""

import copy
import resource
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import transformers

import phisdk.torch
from suite.measure import Case, Figures, check, isolated, race

NEW_TOKENS = 8


def forward(model: Any, x: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return model(x)[0]


def generate(model: Any, x: torch.Tensor) -> torch.Tensor:
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return model.generate(x, attention_mask=torch.ones_like(x), pad_token_id=0, **lengths)


def train(model: Any, x: torch.Tensor) -> torch.Tensor:
    if not hasattr(model, "optimizer"):
        model.optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    loss = model(x, labels=x).loss
    loss.backward()
    model.optimizer.step()
    model.optimizer.zero_grad()
    return loss


class Model(NamedTuple):
    kind: str
    settings: dict[str, Any]
    step: Callable[[Any, torch.Tensor], torch.Tensor]
    small: tuple[int, ...]
    large: tuple[int, ...]


def _sizes(width: int, inner: int, layers: int, heads: int, **others: Any) -> dict[str, Any]:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    return dict(zip(names, (width, inner, layers, heads), strict=True)) | others


_SMOL = _sizes(576, 1536, 30, 9, num_key_value_heads=3, vocab_size=49152, tie_word_embeddings=True)
_TRAINED = {"n_layer": 4, "n_embd": 256, "n_head": 4, "vocab_size": 8192, "eos_token_id": 0}
_IMAGE = (3, 224, 224)
MODELS = {
    "minilm": Model("BertModel", _sizes(384, 1536, 6, 12), forward, (1, 12), (16, 128)),
    "distilgpt2": Model("GPT2LMHeadModel", {"n_layer": 6}, generate, (1, 12), (8, 48)),
    "smollm2": Model("LlamaForCausalLM", _SMOL, generate, (1, 12), (8, 32)),
    "resnet50": Model("ResNetModel", {}, forward, (1, *_IMAGE), (8, *_IMAGE)),
    "training": Model("GPT2LMHeadModel", _TRAINED | {"bos_token_id": 0}, train, (1, 32), (8, 128)),
    "vit": Model("ViTModel", _sizes(192, 768, 12, 3), forward, (1, *_IMAGE), (8, *_IMAGE)),
    "convnext": Model("ConvNextModel", {}, forward, (1, *_IMAGE), (4, *_IMAGE)),
}
WITHOUT_GOAL = ("vit", "convnext")


@lru_cache(1)
def build(name: str) -> Any:
    kind = getattr(transformers, MODELS[name].kind)
    torch.manual_seed(0)
    return kind(kind.config_class(**MODELS[name].settings)).eval()


def example(name: str, size: str) -> torch.Tensor:
    shape = getattr(MODELS[name], size)
    return torch.randn(shape) if len(shape) == 4 else torch.randint(1, 8000, shape)


def contenders(name: str, size: str, interface: str, place: str) -> dict[str, Callable[[], Any]]:
    device, x, step = phisdk.torch.device(place), example(name, size), MODELS[name].step
    ours, theirs = copy.deepcopy(build(name)).to(device), copy.deepcopy(build(name))
    if interface == "compile":
        torch.compiler.reset()
        ours.forward = torch.compile(ours.forward, backend="phisdk")
    return {"phisdk": partial(step, ours, x.to(device)), "torch": partial(step, theirs, x)}


def _time(name: str, size: str, interface: str, place: str) -> Figures:
    calls = contenders(name, size, interface, place)
    check(calls["phisdk"](), calls["torch"]())
    figures = race(calls, place, rounds=4 if size == "small" else 1)
    if (name, interface, place) == ("minilm", "eager", "cpu") and find_spec("torchax"):
        figures |= isolated(_time_torchax, name, size)
    return figures


def _time_torchax(name: str, size: str) -> Figures:
    import torchax

    model, x = build(name), example(name, size)
    torchax.enable_globally()
    model, x = model.to("jax"), x.to("jax")
    return race({"torchax": lambda: forward(model, x).jax().block_until_ready()})


def _peak_bytes(name: str, place: str | None) -> float:
    """How far building the model, moving it and two large steps raise the resident memory."""
    device = phisdk.torch.device(place) if place else "cpu"
    getattr(transformers, MODELS[name].kind)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model, x = build(name).to(device), example(name, "large").to(device)
    for _ in range(2):
        MODELS[name].step(model, x)
    return 1024.0 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)


def _memory(name: str) -> Figures:
    return {
        "phisdk": isolated(_peak_bytes, name, "cpu"),
        "torch": isolated(_peak_bytes, name, None),
    }


def cases(place: str) -> Iterator[Case]:
    for name, model in MODELS.items():
        goal = 1.5 if place == "cpu" and name not in WITHOUT_GOAL else None
        forms = [("small", "eager")] + [("large", "eager")] * (place == "cpu")
        if model.step is forward and name not in WITHOUT_GOAL:
            forms.append(("small", "compile"))
        for size, interface in forms:
            measure = partial(_time, name, size, interface, place)
            yield Case(f"model {name} {size} {interface} {place}", measure, goal)
        if goal:
            yield Case(f"memory {name} large eager cpu", partial(_memory, name), 1.25, "B")
