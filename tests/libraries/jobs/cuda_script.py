"""Training as it is written for CUDA: autocast, a scaler and DDP over NCCL."""

import os

import torch
import torch.distributed as dist
from tiny import FOLDER, RANK, on_host, report
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def model_and_rows():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
    return model, TensorDataset(torch.randn(32, 8), torch.randint(3, (32,)))


def train():
    local_rank = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
    torch.cuda.set_device(local_rank)
    dist.init_process_group("nccl", device_id=torch.device(f"cuda:{local_rank}"))
    model, rows = model_and_rows()
    model = nn.parallel.DistributedDataParallel(model.cuda(), device_ids=[local_rank])
    loader = DataLoader(rows, 4, sampler=DistributedSampler(rows, shuffle=False), pin_memory=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scaler = torch.amp.GradScaler("cuda", init_scale=256)
    for inputs, labels in loader:
        with torch.autocast("cuda", torch.float16):
            logits = model(inputs.cuda(non_blocking=True))
            loss = nn.functional.cross_entropy(logits, labels.to("cuda"))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.cuda.synchronize()
    torch.save(model.module.state_dict(), FOLDER / f"model{RANK}.pt")
    weights = torch.load(FOLDER / f"model{RANK}.pt", map_location="cuda")
    dist.barrier(device_ids=[local_rank])
    dist.destroy_process_group()
    computed = logits.device.type, str(logits.dtype), logits.is_cuda
    report(weights=on_host(weights), computed=computed, scale=scaler.get_scale())


def train_on_cpu():
    """One process, in float32, on both ranks' rows at once."""
    model, rows = model_and_rows()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for inputs, labels in DataLoader(rows, 8):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    report(weights=on_host(model.state_dict()))


if torch.cuda.is_available():
    train()
else:
    train_on_cpu()
