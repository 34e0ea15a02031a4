"""Continuous batching, which sizes its KV cache by itself."""

from tiny import llama, report
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

model = AutoModelForCausalLM.from_pretrained(llama(), device_map="auto")
made = model.generate_batch(
    [[5, 6, 7], [8, 9, 10, 11]],
    GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1),
    ContinuousBatchingConfig(max_memory_percent=0.01, max_batch_tokens=32),
    progress_bar=False,
)
tokens = sorted((output.prompt_ids, output.generated_tokens) for output in made.values())
report(device=model.device.type, tokens=tokens)
