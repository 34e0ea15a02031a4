"""Lightning's `Trainer` in bf16-mixed, on as many devices as the second argument asks for."""

import sys

import lightning
import torch
from tiny import FOLDER, on_host
from torch import nn


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 1))
        self.computed, self.losses = set(), []

    def training_step(self, batch, index):
        predicted = self.layers(batch[0])
        self.computed.add((str(predicted.device), str(predicted.dtype)))
        loss = nn.functional.mse_loss(predicted, batch[1])
        self.losses.append(loss.item())
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


lightning.seed_everything(0)
inputs = torch.randn(16, 8)
rows = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
model = Regression()
trainer = lightning.Trainer(
    precision="bf16-mixed", max_epochs=2, devices=sys.argv[2], default_root_dir=FOLDER
)
trainer.fit(model, torch.utils.data.DataLoader(rows, batch_size=4))
results = {"computed": model.computed, "losses": model.losses}
results["weights"] = on_host(model.state_dict())
torch.save(results, FOLDER / f"rank{trainer.global_rank}.pt")
