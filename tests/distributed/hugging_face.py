"""What each of two ranks runs: `torchrun hugging_face.py ACCELERATE_TORCH_DEVICE FOLDER`."""

import os
import sys
from pathlib import Path

import accelerate  # Before the device is opened, and `Trainer` after.
import torch
import transformers
from torch import nn

import phisdk.torch


class Regression(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.Dropout(dropout), nn.Linear(8, 1))

    def forward(self, x):
        return {"loss": self.layers(x).square().mean()}


def accelerator_averages(device, rank):
    accelerator = accelerate.Accelerator()
    assert (accelerator.device, accelerator.process_index) == (device, rank)
    model = accelerator.prepare(nn.Linear(1, 1, bias=False))
    accelerator.backward(model(torch.tensor([rank + 1.0], device=device)).sum())
    assert next(model.parameters()).grad.item() == 1.5
    assert accelerator.gather(torch.tensor([rank], device=device)).tolist() == [0, 1]
    accelerator.wait_for_everyone()
    accelerator.print("the main rank")


def train(model, inputs, folder, resume=None):
    """Four steps, each on the whole batch, of which a rank gets half."""
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=len(inputs) // 2,
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"x": x} for x in inputs])
    trainer.train(resume and str(resume))
    return [parameter.detach().cpu() for parameter in model.parameters()]


def trainer_averages_and_resumes(folder):
    inputs = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))
    alone = Regression(0.0)
    optimizer = torch.optim.SGD(alone.parameters(), 0.1)
    for _ in range(4):
        optimizer.zero_grad()
        alone(inputs)["loss"].backward()
        optimizer.step()
    trained = train(Regression(0.0), inputs, folder / "plain")
    torch.testing.assert_close(trained, list(alone.parameters()))

    whole = train(Regression(0.5), inputs, folder / "whole")
    resumed = train(Regression(0.5), inputs, folder / "resumed", folder / "whole" / "checkpoint-2")
    assert all(map(torch.equal, whole, resumed))


def main(variable, folder):
    if variable:
        os.environ["ACCELERATE_TORCH_DEVICE"] = variable
    rank = int(os.environ["LOCAL_RANK"])
    accelerator_averages(phisdk.torch.device(f"sim:{rank}"), rank)
    trainer_averages_and_resumes(Path(folder))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
