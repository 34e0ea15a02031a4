"""What the ranks of the process-group tests run: `python ranks.py SCENARIOS PLACE RANKS FOLDER`.

The ranks are forked from one process, which spares each the import of torch.
"""

import itertools
import os
import signal
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import phisdk
import phisdk.torch


def same(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected)


def values(rank, *shape, dtype=torch.float32):
    return torch.randint(1, 6, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def reductions(device, rank, size):
    ops = dist.ReduceOp
    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.int16):
        stacked = torch.stack([values(r, size, 3, dtype=dtype) for r in range(size)])
        expected = [
            (ops.SUM, stacked.sum(0)),
            (ops.PRODUCT, stacked.double().prod(0)),
            (ops.MIN, stacked.amin(0)),
            (ops.MAX, stacked.amax(0)),
        ] + [(ops.AVG, stacked.double().mean(0))] * dtype.is_floating_point
        for op, result in expected:
            mine, row = stacked[rank].to(device, copy=True), stacked[0, 0].to(device, copy=True)
            dist.reduce_scatter(row, list(mine), op)
            same(row, result[rank].to(dtype))
            dist.all_reduce(mine, op)
            same(mine, result.to(dtype))

    total = sum(values(r, size, 3) for r in range(size))
    mine = values(rank, size, 3).to(device)
    row = torch.empty(1, 3, device=device)
    dist.reduce_scatter_tensor(row, mine)
    same(row[0], total[rank])
    dist.reduce(mine, dst=1)
    same(mine, total if rank == 1 else values(rank, size, 3))

    mine = values(rank, size, 3).to(device)
    dist.all_reduce(mine[:, 1], async_op=True).wait()
    same(mine[:, 1], total[:, 1])
    same(mine[:, ::2], values(rank, size, 3)[:, ::2])


def movement(device, rank, size):
    for dtype in (torch.float32, torch.bool, torch.float16):
        everyone = torch.stack([values(r, size, 2, dtype=dtype) for r in range(size)])
        mine = everyone[rank].to(device, copy=True)
        shared = mine.clone().t()
        dist.broadcast(shared, src=1)
        same(shared, everyone[1].t())

        parts = [torch.empty_like(mine) for _ in range(size)]
        dist.all_gather(parts, mine)
        same(torch.stack(parts), everyone)
        whole = mine.new_empty(size * size, 2)
        dist.all_gather_into_tensor(whole, mine)
        same(whole, everyone.flatten(0, 1))

        received = torch.empty_like(mine)
        dist.all_to_all_single(received, mine)
        same(received, everyone[:, rank])
        received = torch.empty_like(mine)
        dist.all_to_all(list(received), list(mine))
        same(received, everyone[:, rank])

        dist.gather(mine[0], list(received) if rank == 1 else None, dst=1)
        same(received, everyone[:, 0] if rank == 1 else everyone[:, rank])
        if hasattr(dist, "gather_single"):
            dist.gather_single(mine[1], received if rank == 1 else None, dst=1)
            same(received, everyone[:, 1] if rank == 1 else everyone[:, rank])
        dist.scatter(received[0], list(mine) if rank == 0 else None, src=0)
        same(received[0], everyone[0, rank])

    sent = torch.full((sum(range(size)),), rank, device=device)
    received = sent.new_empty(rank * size)
    dist.all_to_all_single(received, sent, [rank] * size, list(range(size)))
    same(received, torch.arange(size).repeat_interleave(rank))

    before, after = (rank - 1) % size, (rank + 1) % size
    mine, received = values(rank, 3).to(device), torch.empty(3, 2, device=device)[:, 0]
    ring = [dist.P2POp(dist.isend, mine, after), dist.P2POp(dist.irecv, received, before)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    same(received, values(before, 3))
    dist.barrier()


def coalesced(device, rank, size):
    def inputs(rank):
        return [values(rank, size, 2), values(rank + 9, size)]

    def mine():
        return [tensor.to(device) for tensor in inputs(rank)]

    everyone = [torch.stack(parts) for parts in zip(*map(inputs, range(size)), strict=True)]
    lists = [[torch.empty_like(tensor) for tensor in mine()] for _ in range(size)]
    dist.all_gather_coalesced(lists, mine())
    for gathered, expected in zip(zip(*lists, strict=True), everyone, strict=True):
        same(torch.stack(gathered), expected)
    with pytest.raises(phisdk.PhiError, match="lists of tensors"):
        dist.all_gather_coalesced(lists[1:], mine())

    for named, later in itertools.product([None, device], [False, True]):

        def together(call, *arguments, named=named, later=later):
            with dist._coalescing_manager(device=named, async_ops=later) as manager:
                for each in zip(*arguments, strict=True):
                    call(*each)
            manager.wait()
            return zip(arguments[0], everyone, strict=True)

        for total, parts in together(dist.all_reduce, mine()):
            same(total, parts.sum(0))
        wholes = [tensor.new_empty(size * len(tensor), *tensor.shape[1:]) for tensor in mine()]
        for whole, parts in together(dist.all_gather_into_tensor, wholes, mine()):
            same(whole, parts.flatten(0, 1))
        rows = [tensor[:1] for tensor in mine()]
        for row, parts in together(dist.reduce_scatter_tensor, rows, mine()):
            same(row[0], parts.sum(0)[rank])

    received = torch.empty(3, device=device)
    with dist._coalescing_manager(device=device):
        dist.isend(values(rank, 3).to(device), (rank + 1) % size)
        dist.irecv(received, (rank - 1) % size)
    same(received, values((rank - 1) % size, 3))


def collectives(device, rank, size):
    reductions(device, rank, size)
    movement(device, rank, size)
    movement("cpu", rank, size)
    coalesced(device, rank, size)

    mine = torch.tensor(rank, device=device)
    if rank == 1:
        dist.send(mine, dst=0)
    elif rank == 0:
        assert (dist.recv(mine), mine.item()) == (1, 1)

    objects = [None] * size
    dist.all_gather_object(objects, {"rank": rank})
    assert objects == [{"rank": r} for r in range(size)]

    ends = dist.new_group([0, size - 1])
    if rank in (0, size - 1):
        mine = torch.tensor([rank + 1], device=device)
        dist.all_reduce(mine, group=ends)
        assert mine.item() == size + 1

    with pytest.raises(phisdk.PhiError, match="elements"):
        dist.all_gather_into_tensor(mine.new_empty(size + 1), mine.new_empty(1))


def own_collectives(device, rank, size):
    """A plugin brings its all-reduce, here by way of the store. The host does the rest."""
    calls = []

    class ThroughStore:
        def __init__(self, place, store, rank, world_size, timeout):
            self.store = store

        def all_reduce(self, tensor, op):
            calls.append((str(tensor.place), op))
            self.store.set(str(rank), str(tensor.item()))
            phisdk.ops.fill_(tensor, sum(float(self.store.get(str(r))) for r in range(size)))

        def close(self):
            calls.append("closed")

    phisdk.dispatch.discovery.get_backend(phisdk.Place("sim")).collectives(ThroughStore)
    mine = torch.tensor([rank + 1.0], device=device)
    dist.all_reduce(mine)
    assert mine.item() == size * (size + 1) / 2
    dist.broadcast(mine.fill_(rank), src=1)
    assert mine.item() == 1
    dist.destroy_process_group()
    assert calls == [("sim:0", "sum"), "closed"]


def two_of_three(device, rank, size):
    """The first call is a message, and the plugin connects only once every rank has come."""
    calls = []

    class Reducing:
        def __init__(self, place, store, rank, world_size, timeout):
            self.store = store
            store.set(f"here {rank}", "")
            store.wait([f"here {other}" for other in range(world_size)])

    class Sending(Reducing):
        def send(self, tensor, peer, tag):
            calls.append("send")
            self.store.set(f"to {peer}", tensor.numpy().tobytes())

        def recv(self, tensor, peer, tag):
            calls.append("recv")
            phisdk.ops.copy_(tensor, phisdk.tensor(list(self.store.get(f"to {rank}"))))

    def message(group, source, target):
        mine = torch.tensor([rank + 0.5], device=device)
        if rank == source:
            dist.send(mine, target, group)
        elif rank == target:
            dist.recv(mine, source, group)
            assert mine.item() == source + 0.5

    for plugin in (Reducing, Sending):
        phisdk.dispatch.discovery.get_backend(phisdk.Place("sim")).collectives(plugin)
        group = dist.new_group()
        message(group, 0, 1)
        dist.all_reduce(torch.ones(1, device=device), group=group)
        message(group, 1, 0)
        message(group, 2, 1)
    assert calls == [[], ["recv"], ["send"]][rank]


def first_messages(device, rank, size):
    """With whatever collectives the place's own plugin has."""
    mine = torch.tensor([rank], device=device)
    if rank == 2:
        dist.send(mine, 0)
    elif rank == 0:
        assert (dist.recv(mine), mine.item()) == (2, 2)
    dist.barrier()


def step(model, optimizer, inputs):
    optimizer.zero_grad()
    model(inputs).square().mean().backward()
    optimizer.step()


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.LayerNorm(8), nn.Linear(8, 2))


def train_both(parallel, alone, device, rank, size):
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, 0.9) for m in (parallel, alone)]
    for batch in torch.randn(4, 16, 5, generator=torch.Generator().manual_seed(0)):
        step(parallel, optimizers[0], batch[rank::size].to(device))
        step(alone, optimizers[1], batch)


def training(device, rank, size):
    for options in ({}, {"gradient_as_bucket_view": True, "find_unused_parameters": True}):
        model, alone = network(rank).to(device), network(0)
        train_both(DistributedDataParallel(model, **options), alone, device, rank, size)
        for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
            same(ours, theirs)


def sparse_gradients(device, rank, size):
    torch.manual_seed(0)
    alone = nn.Embedding(9, 3, sparse=True)
    table = nn.Embedding.from_pretrained(alone.weight.to(device), freeze=False, sparse=True)
    parallel = nn.parallel.DistributedDataParallel(table)
    ids = torch.tensor([[other, 7, 7] for other in range(size)])
    parallel(ids[rank].to(device)).sin().mean().backward()
    alone(ids).sin().mean().backward()
    assert table.weight.grad.is_sparse
    torch.testing.assert_close(table.weight.grad.cpu().to_dense(), alone.weight.grad.to_dense())


def sharded(device, rank, size):
    mesh = init_device_mesh("phi", (size,))
    model, alone = network(0).to(device), network(0)
    for part in (model[0], model):
        fully_shard(part, mesh=mesh)
    train_both(model, alone, device, rank, size)
    for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        same(ours.full_tensor(), theirs)


def tensor_parallel(device, rank, size):
    mesh, inputs = init_device_mesh("phi", (size,)), values(0, 3, 5)
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 2))
    expected = model(inputs)
    (gradient,) = torch.autograd.grad(expected.sum(), model[0].weight)
    output = parallelize_module(model.to(device), mesh, plan)(inputs.to(device))
    output.sum().backward()
    same(output, expected)
    same(model[0].weight.grad.full_tensor(), gradient)


def shared_batch_norm(device, rank, size):
    ours, theirs = nn.SyncBatchNorm(3).to(device), nn.BatchNorm1d(3)
    whole = values(0, 3 * size, 3).requires_grad_()
    part = whole.detach()[rank::size].to(device).requires_grad_()
    for norm, inputs in ((ours, part), (theirs, whole)):
        norm(inputs).exp().sum().backward()
    same(part.grad, whole.grad[rank::size])
    same(ours.running_var, theirs.running_var)


def lose_a_rank(device, rank, size):
    parallel = DistributedDataParallel(nn.Linear(5, 2).to(device))
    optimizer = torch.optim.SGD(parallel.parameters(), 0.1)
    inputs = torch.ones(4, 5, device=device)
    for _ in range(2):
        step(parallel, optimizer, inputs)
    dist.barrier()
    if rank == size - 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match=r"(?i)connection|timed out|socket"):
        step(parallel, optimizer, inputs)
    assert inputs.sum().item() == 20


def run_rank(scenarios, place, rank, size, folder):
    device = phisdk.torch.device(place)
    address = (Path(folder) / "store").as_uri()
    dist.init_process_group("phi", address, timedelta(seconds=60), size, rank)
    for name in scenarios.split():
        globals()[name](device, rank, size)


def main(scenarios, place, size, folder):
    torch.optim.SGD(nn.Linear(1, 1).parameters())  # Its slow imports happen once, here.
    children = []
    for rank in range(int(size)):
        if not (child := os.fork()):
            signal.alarm(240)
            try:
                run_rank(scenarios, place, rank, int(size), folder)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        children.append(child)
    print(*(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children))


if __name__ == "__main__":
    main(*sys.argv[1:])
