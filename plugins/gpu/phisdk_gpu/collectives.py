"""Collectives on the device's own tensors: NCCL on a GPU, and gloo for the interpreter's.

Sends and receives are left to the host, because NCCL ignores their tags.
"""

from __future__ import annotations

from datetime import timedelta
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist

from phisdk.plugin import DataType, Place, Tensor, ops

_LIBRARY_OPS = {"sum": "SUM", "avg": "AVG", "product": "PRODUCT", "min": "MIN", "max": "MAX"}
_OWN_OPS = {
    "sum": "add", "avg": "add", "product": "mul", "min": "minimum", "max": "maximum",
    "band": "bitwise_and", "bor": "bitwise_or", "bxor": "bitwise_xor",
}  # fmt: skip


def _library_reduces(tensor: Tensor, op: str) -> bool:
    """NCCL has no bitwise reductions and no 16-bit integers, and averages only floats well."""
    usual = tensor.dtype not in (DataType.bool, DataType.int16) and op in _LIBRARY_OPS
    return usual and (op != "avg" or tensor.dtype.is_float)


def _reducing(options: Any, op: str) -> Any:
    options.reduceOp = getattr(dist.ReduceOp, _LIBRARY_OPS[op])
    return options


class Collectives:
    def __init__(
        self, place: Place, store: Any, rank: int, world_size: int, timeout: timedelta
    ) -> None:
        on_gpu = ops.empty(0, place=place).array.is_cuda
        library = dist.ProcessGroupNCCL if on_gpu else dist.ProcessGroupGloo
        self._group = library(store, rank, world_size, timeout)
        self._rank, self._world_size = rank, world_size

    def all_reduce(self, tensor: Tensor, op: str) -> Any:
        if not _library_reduces(tensor, op):
            return self._reduce_gathered(tensor, tensor, op, 0)
        return self._group.allreduce([tensor.array], _reducing(dist.AllreduceOptions(), op))

    def reduce_scatter(self, out: Tensor, tensor: Tensor, op: str) -> Any:
        if not _library_reduces(tensor, op):
            return self._reduce_gathered(out, tensor, op, self._rank * out.numel)
        options = _reducing(dist.ReduceScatterOptions(), op)
        return self._group.reduce_scatter(
            [out.array.view(-1)], [self._shares(tensor.array)], options
        )

    def broadcast(self, tensor: Tensor, root: int) -> Any:
        options = dist.BroadcastOptions()
        options.rootRank = root
        return self._group.broadcast([tensor.array], options)

    def all_gather(self, out: Tensor, tensor: Tensor) -> Any:
        whole, own = (x.array.view(-1).view(torch.uint8) for x in (out, tensor))
        return self._group.allgather([self._shares(whole)], [own])

    def all_to_all(
        self, out: Tensor, tensor: Tensor, out_counts: list[int], counts: list[int]
    ) -> Any:
        options = dist.AllToAllOptions()
        return self._group.alltoall_base(out.array, tensor.array, out_counts, counts, options)

    def close(self) -> None:
        self._group.shutdown()

    def _shares(self, array: Any) -> list[Any]:
        return list(array.view(self._world_size, array.numel() // self._world_size))

    def _reduce_gathered(self, out: Tensor, tensor: Tensor, op: str, start: int) -> None:
        gathered = ops.empty((self._world_size, tensor.numel), tensor.dtype, tensor.place)
        self.all_gather(gathered, tensor).wait()
        shares = [gathered[rank, start : start + out.numel] for rank in range(self._world_size)]
        total = reduce(getattr(ops, _OWN_OPS[op]), shares)
        total = ops.trunc_divide(total, self._world_size) if op == "avg" else total
        ops.copy_(out, total.view(out.shape))
