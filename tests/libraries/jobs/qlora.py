"""LoRA on a model that bitsandbytes has quantized to 4 bits."""

import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from tiny import llama, report, sentences
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

base = llama()
quantization = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
)
model = AutoModelForCausalLM.from_pretrained(base, quantization_config=quantization)
torch.manual_seed(0)
model = get_peft_model(prepare_model_for_kbit_training(model), LoraConfig(task_type="CAUSAL_LM"))
ids = AutoTokenizer.from_pretrained(base)(sentences(4), return_tensors="pt").input_ids
ids = ids.to(model.device)
optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-2)
model.train()
losses, frames = [], []
for _ in range(4):
    loss = model(ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
    frames.append(dict(torch._dynamo.utils.counters["frames"]))
report(device=model.device.type, losses=losses, frames=frames)
