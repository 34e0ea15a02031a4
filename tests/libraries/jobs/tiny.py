"""Small random models on disk, and how a job reports."""

import os
import sys
from pathlib import Path

import torch

WORDS = ["<pad>", "<eos>", "<unk>", *(f"w{number}" for number in range(61))]
FOLDER = Path(sys.argv[1])
"""Where this run keeps its files."""
RANK = int(os.environ.get("RANK", 0))
ON_CPU = not torch.accelerator.is_available()


def report(**results):
    torch.save(results, FOLDER / f"rank{RANK}.pt")


def on_host(state):
    return {name: tensor.detach().float().cpu() for name, tensor in state.items()}


def sentences(count, length=8):
    drawn = torch.randint(
        3, len(WORDS), (count, length), generator=torch.Generator().manual_seed(0)
    )
    return [" ".join(WORDS[number] for number in row) for row in drawn.tolist()]


def save_tokenizer(path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="<eos>",
        unk_token="<unk>",
        model_max_length=64,
        chat_template="{% for message in messages %}{{ message.content }} {% endfor %}",
    ).save_pretrained(path)


def _saved(model_class, config):
    torch.manual_seed(0)
    path = FOLDER / f"{config.model_type}{RANK}"
    model_class(config).save_pretrained(path, is_main_process=True)
    save_tokenizer(path)
    return str(path)


_SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
}


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(**_SIZES, bos_token_id=None, eos_token_id=1, initializer_range=0.2)
    return _saved(LlamaForCausalLM, config)


def bert():
    from transformers import BertConfig, BertModel

    config = BertConfig(**_SIZES, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    return _saved(BertModel, config)
