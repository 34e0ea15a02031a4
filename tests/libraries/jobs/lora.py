"""LoRA in bfloat16 with checkpointing, by `Trainer` or TRL: train, save, resume and load."""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from tiny import FOLDER, ON_CPU, llama, on_host, report, sentences
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)

BASE = llama()
TOKENIZER = AutoTokenizer.from_pretrained(BASE)
TEXTS = Dataset.from_dict({"text": sentences(16)})


def trainer_for(folder, dropout):
    set_seed(0)
    lora = LoraConfig(r=4, lora_dropout=dropout, task_type="CAUSAL_LM")
    options = {
        "max_steps": 4,
        "save_steps": 2,
        "logging_steps": 1,
        "per_device_train_batch_size": 2,
        "learning_rate": 1e-2,
        "use_cpu": ON_CPU,
        "disable_tqdm": True,
    }
    model = AutoModelForCausalLM.from_pretrained(BASE)
    if sys.argv[2] == "trl":
        from trl import SFTConfig, SFTTrainer

        # Its defaults are bfloat16 and checkpointing.
        return SFTTrainer(
            model, SFTConfig(folder, **options), train_dataset=TEXTS, peft_config=lora
        )
    return Trainer(
        get_peft_model(model, lora),
        TrainingArguments(folder, bf16=True, gradient_checkpointing=True, **options),
        DataCollatorForLanguageModeling(TOKENIZER, mlm=False),
        TEXTS.map(lambda row: TOKENIZER(row["text"]), remove_columns="text"),
    )


def train(name, dropout, checkpoint=None):
    trainer, rows, computed = trainer_for(str(FOLDER / name), dropout), [], set()
    trainer.model.get_input_embeddings().register_forward_hook(
        lambda layer, inputs, output: rows.extend(map(tuple, inputs[0].tolist()))
    )
    trainer.model.get_base_model().model.layers[0].mlp.up_proj.register_forward_hook(
        lambda layer, inputs, output: computed.add((str(output.device), str(output.dtype)))
    )
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    return {
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "weights": on_host(get_peft_model_state_dict(trainer.model)),
        "rows": rows,
        "computed": computed,
    }


# A device draws other random numbers than the CPU, so only a run without dropout can match it.
results = {"plain": train("plain", 0)}
if not ON_CPU:
    results["whole"] = train("whole", 0.2)
    results["resumed"] = train("resumed", 0.2, str(FOLDER / "whole" / "checkpoint-2"))
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(BASE), FOLDER / "whole")
    results["loaded"] = on_host(get_peft_model_state_dict(loaded))
report(**results)
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
