"""transformers on the device: generation, `pipeline`, `Trainer`, and pretrained models."""

from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

from phisdk.cli.models.inputs import read_audio
from support.torch_device import assert_like_cpu, each

TEXT = (
    "A new chip arrives on a Monday. By Tuesday it can copy memory, by Wednesday it can add, and "
    "on Friday somebody asks why the language model is not yet running on it. The engineer writes "
    "one file, changes one line, and goes home early to water the tomatoes before the sun has set."
)


def tiny_llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=40,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        initializer_range=0.5,
        pad_token_id=0,
    )
    return transformers.LlamaForCausalLM(config).eval()


def generate(device, **options):
    prompts = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 3]], device=device)
    model = tiny_llama().to(device)
    torch.manual_seed(1)
    return model.generate(prompts, attention_mask=prompts.ne(0).long(), max_new_tokens=6, **options)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@each(
    "options",
    greedy={"repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
    beams={"num_beams": 3, "num_return_sequences": 2},
    narrowest_sampling={"do_sample": True, "top_k": 1},
)
def test_generation(device, options, cache):
    assert_like_cpu(lambda d: generate(d, cache_implementation=cache, **options), device)


def test_sampling_follows_the_seed(device, second_device):
    options = {"do_sample": True, "top_p": 0.95, "temperature": 3.0}
    sampled = generate(device, **options).tolist()
    assert sampled == generate(second_device, **options).tolist() != generate(device).tolist()


def test_save_and_load_pretrained(device, tmp_path):
    pytest.importorskip("accelerate")
    tiny_llama().to(device).save_pretrained(tmp_path)
    for options in ({}, {"device_map": device}):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
        assert model.device == options.get("device_map", torch.device("cpu"))
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert model.to(device).train().training
        torch.testing.assert_close(model.cpu().state_dict(), tiny_llama().state_dict())


def fine_tune(model, tokens, device, folder, steps, resume=None):
    """The loss at each step. A run in a folder named "whole" saves a checkpoint halfway."""
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=device == "cpu",
        max_steps=steps,
        save_strategy="steps" if folder.name == "whole" else "no",
        save_steps=steps // 2,
        logging_steps=1,
        per_device_train_batch_size=2,
        disable_tqdm=True,
        optim="adamw_torch_fused",
    )
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train(resume and str(resume))
    assert model.device == torch.device(device)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def check_fine_tuning(load, tokens, device, folder, steps, monkeypatch):
    """`load(dropout)` makes the model. The CPU draws other random numbers, so it runs without."""
    pytest.importorskip("accelerate")
    expected = fine_tune(load(0.0), tokens, "cpu", folder / "cpu", steps)
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(device))
    losses = fine_tune(load(0.0), tokens, device, folder / "plain", steps)
    assert losses == pytest.approx(expected, rel=1e-3)

    whole, resumed = load(0.1), load(0.1)
    losses = fine_tune(whole, tokens, device, folder / "whole", steps)
    halfway = folder / "whole" / f"checkpoint-{steps // 2}"
    assert fine_tune(resumed, tokens, device, folder / "resumed", steps, halfway) == losses
    assert all(map(torch.equal, whole.parameters(), resumed.parameters()))
    return expected


def test_trainer(device, tmp_path, monkeypatch):
    def load(dropout):
        model = tiny_llama()
        for layer in model.model.layers:
            layer.self_attn.attention_dropout = dropout
        return model

    check_fine_tuning(load, torch.arange(40).view(8, 5), device, tmp_path, 4, monkeypatch)


@pytest.mark.parametrize("named", [False, True])
def test_trainer_and_accelerate_agree_on_the_device(second_device, named, tmp_path, monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    if named:
        monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(second_device))
    with torch.phi.device(0 if named else second_device):
        arguments, accelerator = transformers.TrainingArguments(tmp_path), accelerate.Accelerator()
        assert arguments.device == accelerator.device == second_device
        accelerator.save_state(tmp_path)
        drawn = torch.rand(4, device=second_device)
        accelerator.load_state(tmp_path)
        assert torch.equal(torch.rand(4, device=second_device), drawn)


@pytest.mark.slow
@pytest.mark.models
def test_distilgpt2_fine_tunes_along_the_cpus_curve_and_resumes(device, tmp_path, monkeypatch):
    name = "distilbert/distilgpt2"

    def load(dropout):
        rates = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], dropout)
        return transformers.AutoModelForCausalLM.from_pretrained(name, **rates)

    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name).encode(TEXT))
    losses = check_fine_tuning(load, tokens.unfold(0, 12, 6), device, tmp_path, 20, monkeypatch)
    assert losses[-1] < losses[0] / 2


@pytest.mark.slow
@pytest.mark.models
def test_smollm2_generates_the_cpus_greedy_tokens(device):
    name, chat = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        [{"role": "user", "content": "Why is snow white?"}],
    )
    options = {"max_new_tokens": 24, "do_sample": False, "return_tensors": True}

    def answer(device):
        pipe = transformers.pipeline("text-generation", name, device=device, dtype=torch.float32)
        assert pipe.model.device == torch.device(device)
        return pipe(chat, **options)[0]["generated_token_ids"]

    assert answer(device) == answer("cpu")


@pytest.mark.slow
@pytest.mark.models
def test_whisper_gives_the_cpus_transcript(device):
    """The recording was synthesised with eSpeak NG."""
    pytest.importorskip("soundfile")
    samples = read_audio(Path(__file__).with_name("speech.ogg"), 16_000)

    def transcript(device):
        task = "automatic-speech-recognition"
        pipe = transformers.pipeline(task, "openai/whisper-tiny", device=device)
        assert pipe.model.device == torch.device(device)
        return pipe(samples, generate_kwargs={"language": "en", "num_beams": 1})["text"]

    assert "understand" in (expected := transcript("cpu"))
    assert transcript(device) == expected
