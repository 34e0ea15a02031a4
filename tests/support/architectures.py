"""Small transformers models with random weights, and inputs for them."""

import torch
import transformers

VOCABULARY = 96
_TEXT = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def text():
    tokens = torch.randint(3, VOCABULARY, (2, 7))
    mask = torch.ones_like(tokens)
    mask[1, :2] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.flip(0)}


def image():
    return {"pixel_values": torch.randn(3, 3, 32, 32), "labels": torch.tensor([0, 4, 2])}


def _speech():
    return {"input_features": torch.randn(2, 8, 24), "labels": torch.randint(3, VOCABULARY, (2, 5))}


_FAMILIES = {
    "gpt2": (
        "GPT2LMHeadModel",
        {**_TEXT, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64},
        text,
    ),
    "bert": ("BertForMaskedLM", {**_TEXT, **_ENCODER, "max_position_embeddings": 64}, text),
    "llama": ("LlamaForCausalLM", {**_TEXT, **_ENCODER, "num_key_value_heads": 2}, text),
    "t5": (
        "T5ForConditionalGeneration",
        {**_TEXT, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
        | {"decoder_start_token_id": 0},
        text,
    ),
    "vit": (
        "ViTForImageClassification",
        {**_ENCODER, "image_size": 32, "patch_size": 8, "num_labels": 5},
        image,
    ),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "num_labels": 5},
        image,
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        {**_TEXT, "d_model": 32, "num_mel_bins": 8, "decoder_start_token_id": 1}
        | {"max_source_positions": 12, "max_target_positions": 32}
        | {"encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 48}
        | {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 48}
        | {"suppress_tokens": None, "begin_suppress_tokens": None},
        _speech,
    ),
}
FAMILIES = tuple(_FAMILIES)


def build(family, **overrides):
    """A seeded model in eval mode on the CPU, and its keyword inputs, `labels` among them."""
    name, settings, inputs = _FAMILIES[family]
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings | overrides)).eval(), inputs()


def moved(inputs, device):
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}
