"""Hugging Face architectures with random weights, in bfloat16."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from trial import REFERENCE, Entry, Trial

COMPILERS: dict[str, dict[str, str]] = {
    "inductor": {},
    "inductor reduce-overhead": {"mode": "reduce-overhead"},
    "phisdk": {"backend": "phisdk"},
}
# Llama 3.2 1B, with a smaller vocabulary. The other configurations default to their base sizes.
_LLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
_TINY = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
_VOCABULARY = 100  # of the inputs


def _model(kind: str, head: str, **config: Any) -> nn.Module:
    import transformers

    settings = transformers.AutoConfig.for_model(kind, **config)
    return getattr(transformers, f"AutoModel{head}").from_config(settings).eval()


def _transformer(kind: str, head: str, size: str, **config: Any) -> nn.Module:
    if size == "tiny":
        config |= _TINY | {"intermediate_size": 64, "num_key_value_heads": 1, "vocab_size": 128}
        config |= {"image_size": 32, "bos_token_id": 1, "eos_token_id": 2}
    elif size == "quick":
        config |= {"num_hidden_layers": 4}
    return _model(kind, head, use_cache=False, **config)


def _tokens(size: str, *shape: int) -> Tensor:
    return torch.randint(_VOCABULARY, (2, 8) if size == "tiny" else shape)


def _images(size: str) -> Tensor:
    return torch.randn((1, 3, 32, 32) if size == "tiny" else (8, 3, 224, 224))


class Infer(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


class Train(Infer):
    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, labels=tokens).loss


class Decode(Infer):
    """One token at the last place of a full key-value cache, which this module also plays."""

    def __init__(self, model: nn.Module, length: int) -> None:
        super().__init__(model)
        config = model.config
        shape = 1, config.num_key_value_heads, length, config.head_dim
        for layer in range(config.num_hidden_layers):
            self.register_buffer(f"keys{layer}", torch.randn(shape))
            self.register_buffer(f"values{layer}", torch.randn(shape))
        self.register_buffer("position", torch.tensor([length - 1]))
        self.register_buffer("mask", torch.ones(1, 1, 1, length, dtype=torch.bool))

    def update(self, key: Tensor, value: Tensor, layer: int, *_: Any, **__: Any) -> Any:
        keys, values = getattr(self, f"keys{layer}"), getattr(self, f"values{layer}")
        return keys.index_copy_(2, self.position, key), values.index_copy_(2, self.position, value)

    def forward(self, token: Tensor) -> Tensor:
        return self.model(token, self.mask, self.position[None], past_key_values=self).logits


def _llama(size: str) -> nn.Module:
    return _transformer("llama", "ForCausalLM", size, **_LLAMA)


def _resnet(size: str) -> nn.Module:
    config: dict[str, Any] = {} if size == "full" else {"depths": [1, 1, 1, 1]}
    if size == "tiny":
        config = {"depths": [1, 1], "embedding_size": 8, "hidden_sizes": [16, 32]}
    return _model("resnet", "", **config).to(memory_format=torch.channels_last)


MODELS: dict[str, Callable[[str], tuple[nn.Module, Tensor]]] = {
    "bert": lambda size: (Infer(_transformer("bert", "", size)), _tokens(size, 8, 128)),
    "gpt2": lambda size: (Infer(_transformer("gpt2", "ForCausalLM", size)), _tokens(size, 1, 256)),
    "llama prefill": lambda size: (Infer(_llama(size)), _tokens(size, 1, 1024)),
    "llama decode": lambda size: (
        Decode(_llama(size), 8 if size == "tiny" else 1024),
        torch.randint(_VOCABULARY, (1, 1)),
    ),
    "llama train": lambda size: (Train(_llama(size)), _tokens(size, 2, 512)),
    "vit": lambda size: (Infer(_transformer("vit", "", size)), _images(size)),
    "resnet": lambda size: (
        Infer(_resnet(size)),
        _images(size).contiguous(memory_format=torch.channels_last),
    ),
}


def _device(contender: str, on_gpu: bool) -> torch.device | None:
    """The phi device, for those that need it. Compiled on a GPU, phisdk takes cuda tensors."""
    if contender != "phisdk eager" and (contender != "phisdk" or on_gpu):
        return None
    import phisdk.torch

    return phisdk.torch.device("gpu" if on_gpu else "gpu_interp")


def _training_step(model: nn.Module, forward: Any, tokens: Tensor) -> Callable[[], Tensor]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    watched = model.model.model.layers[0].self_attn.q_proj.weight

    def step() -> Tensor:
        optimizer.zero_grad()
        forward(tokens).backward()
        optimizer.step()
        return watched.grad

    return step


def _build(name: str, contender: str, size: str) -> Trial:
    on_gpu = size != "tiny"
    with torch.device("cuda" if on_gpu else "cpu"):  # random numbers are far quicker there
        model, x = MODELS[name](size)
    for dtype in (torch.bfloat16, torch.float32 if contender == REFERENCE else torch.bfloat16):
        model, x = model.to(dtype), x.to(dtype) if x.is_floating_point() else x
    if device := _device(contender, on_gpu):
        model, x = model.cpu().to(device), x.cpu().to(device)
    forward = torch.compile(model, **COMPILERS[contender]) if contender in COMPILERS else model
    if isinstance(model, Train):
        return Trial(_training_step(model, forward, x), {})
    return Trial(functools.partial(forward, x), {}, torch.no_grad)


def entries(size: str) -> Iterator[Entry]:
    """`size` is "full", "quick" (four layers) or "tiny" (interpreted)."""
    compiled = ["phisdk"] if size == "tiny" else list(COMPILERS)
    for name in MODELS:
        for contender in (REFERENCE, "eager", *compiled, "phisdk eager"):
            yield Entry("models", name, contender, functools.partial(_build, name, contender, size))
