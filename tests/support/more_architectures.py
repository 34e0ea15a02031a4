"""Further transformers architectures, shrunk from their default configurations."""

import torch
import transformers

from support.architectures import VOCABULARY, image, text

# Each applies to the configurations that have it.
_SMALL = {
    "vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0,
    "hidden_size": 32, "embedding_size": 32, "intermediate_size": 48,
    "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8,
    "max_position_embeddings": 64, "rotary_dim": 4, "ffn_dim": 48, "word_embed_proj_dim": 32,
    "d_ff": 48, "d_kv": 8, "num_decoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48, "decoder_attention_heads": 4, "num_local_experts": 4, "num_experts": 4,
    "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16, "image_size": 32, "patch_size": 8, "layer_types": None,
}  # fmt: skip


def _tokens():
    return {name: value for name, value in text().items() if name != "attention_mask"}


def _large_image():
    return image() | {"pixel_values": torch.randn(3, 3, 64, 64)}


def _segments():
    return {"pixel_values": torch.randn(2, 3, 64, 64), "labels": torch.randint(5, (2, 64, 64))}


def _waves():
    return {"input_values": torch.randn(2, 400), "labels": torch.randint(3, VOCABULARY, (2, 4))}


def _captions():
    tokens = torch.randint(3, VOCABULARY, (3, 7))
    return {"pixel_values": image()["pixel_values"], "input_ids": tokens, "return_loss": True}


def _video():
    return image() | {"pixel_values": torch.randn(3, 4, 3, 32, 32)}


_STAGES = {"hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1]}
_CONVNEXT = _STAGES | {"patch_size": 2, "num_stages": 4}
_SWIN = {"patch_size": 2, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4}
_WAVES = {"conv_dim": [16, 16], "conv_stride": [5, 4], "conv_kernel": [10, 3]} | {
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 4,
}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
_TOWER = {name: _SMALL[name] for name in ("hidden_size", "intermediate_size", "num_hidden_layers")}
_TOWERS = {
    "text_config": _TOWER | {"num_attention_heads": 4, "vocab_size": VOCABULARY},
    "vision_config": _TOWER | {"num_attention_heads": 4, "image_size": 32, "patch_size": 8},
}
_GROUPS = [
    ("ForCausalLM", text, "mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt_neox gptj"),
    ("ForCausalLM", text, "bloom falcon mpt stablelm starcoder2 olmo2 cohere granite gpt_bigcode"),
    ("ForCausalLM", text, "opt codegen xglm mixtral qwen2_moe olmoe gpt_oss deepseek_v3"),
    ("ForCausalLM", text, "gpt_neo xlnet"),
    ("ForCausalLM", _tokens, "mamba mamba2 rwkv"),
    ("ForMaskedLM", text, "roberta distilbert albert electra deberta-v2 mpnet modernbert convbert"),
    ("ForMaskedLM", text, "roformer longformer mobilebert funnel"),
    ("ForMaskedLM", _tokens, "fnet"),
    ("ForSeq2SeqLM", text, "bart marian pegasus mt5 m2m_100 longt5 switch_transformers"),
    ("ForImageClassification", image, "beit dinov2 swin swinv2"),
    ("ForImageClassification", _large_image, "convnext convnextv2 regnet mobilenet_v2 poolformer"),
    ("ForImageClassification", _large_image, "mobilevit bit"),
    ("ForSemanticSegmentation", _segments, "segformer"),
    ("ForVideoClassification", _video, "videomae"),
    ("ForCTC", _waves, "wav2vec2 hubert wavlm"),
    ("", _captions, "clip siglip"),
]  # fmt: skip
_OWN = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "deepseek_v3": _LATENT | {"v_head_dim": 8, "num_key_value_heads": 4, "n_group": 2}
    | {"topk_group": 1, "first_k_dense_replace": 1},
    "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 8, "chunk_size": 4},
    "rwkv": {"attention_hidden_size": 32, "use_cache": False},
    "modernbert": {"cls_token_id": 1, "sep_token_id": 2},
    "longformer": {"attention_window": 4},
    "mobilebert": {"intra_bottleneck_size": 16, "embedding_size": 16},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "swin": _SWIN, "swinv2": _SWIN,
    "convnext": _CONVNEXT, "convnextv2": _CONVNEXT,
    "regnet": _STAGES | {"groups_width": 8}, "poolformer": _STAGES,
    "bit": {"hidden_sizes": [32, 64], "depths": [1, 1], "num_groups": 4},
    "mobilenet_v2": {"depth_multiplier": 0.25, "initializer_range": 0.3},
    "mobilevit": {"hidden_sizes": [8, 16, 24], "patch_size": 2, "initializer_range": 0.2}
    | {"neck_hidden_sizes": [8, 8, 8, 8, 16, 16, 32]},
    "segformer": _STAGES | {"num_attention_heads": [1, 2, 2, 4], "decoder_hidden_size": 16},
    "videomae": {"num_frames": 4},
    "wav2vec2": _WAVES, "hubert": _WAVES, "wavlm": _WAVES,
    "clip": _TOWERS, "siglip": _TOWERS,
}  # fmt: skip
_TASKS = {name: (task, inputs) for task, inputs, names in _GROUPS for name in names.split()}
ARCHITECTURES = tuple(_TASKS)


def build(name):
    """A seeded model in eval mode on the CPU, and keyword inputs for which it gives a loss."""
    task, inputs = _TASKS[name]
    default = transformers.AutoConfig.for_model(name)
    given = {default.attribute_map.get(key, key): value for key, value in _SMALL.items()}
    settings = {key: value for key, value in given.items() if key in vars(default)}
    config = type(default)(**settings | _OWN.get(name, {}), num_labels=5, decoder_start_token_id=1)
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModel{task}").from_config(config).eval(), inputs()
