"""Train a small network with DistributedDataParallel on a phisdk device.

    torchrun --standalone --nproc-per-node 2 examples/train_ddp.py --place sim

Rank 0 then trains the same network alone, on the CPU and the whole batch, and compares the weights.
"""

import argparse
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import phisdk.torch

TOLERANCE = 1e-5


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 4))


def train(model, device, steps, rank=0, ranks=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    data = torch.Generator().manual_seed(1)
    for _ in range(steps):
        inputs = torch.randn(840, 16, generator=data)[rank::ranks].to(device)
        loss = nn.functional.cross_entropy(model(inputs), inputs[:, :4].argmax(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--place", default="sim", help="a place; {} stands for the local rank")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()

    device = phisdk.torch.device(args.place.format(os.environ["LOCAL_RANK"]))
    dist.init_process_group("phi", timeout=timedelta(minutes=5))
    rank, ranks = dist.get_rank(), dist.get_world_size()
    model = network().to(device)
    loss = train(DistributedDataParallel(model), device, args.steps, rank, ranks)
    dist.destroy_process_group()

    if rank == 0:
        alone = network()
        train(alone, "cpu", args.steps)
        pairs = zip(model.parameters(), alone.parameters(), strict=True)
        gap = (
            torch.stack([(ours.cpu() - theirs).abs().max() for ours, theirs in pairs]).max().item()
        )
        print(f"{ranks} ranks on {args.place}: loss {loss:.4f}, weights {gap:.1e} from the CPU's")
        sys.exit(0 if gap <= TOLERANCE else 1)


if __name__ == "__main__":
    main()
