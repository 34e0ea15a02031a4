"""The seven collectives that carry the process group, on flat tensors.

Each returns something to wait for, or None.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from phisdk.core.errors import DTypeError
from phisdk.torch.distributed.work import Work
from phisdk.torch.tensors import unwrap

REDUCTIONS = {
    name: getattr(dist.ReduceOp, name.upper())
    for name in ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")
}


def _landing(out: Tensor) -> Tensor:
    return out if out.is_cpu else torch.empty_like(out, device="cpu")


def _then_copy(work: Any, out: Tensor, staged: Tensor) -> Work:
    return Work([work], [lambda: out.copy_(staged)])


class HostCollectives:
    """For any plugin: through the host, over gloo."""

    def __init__(self, gloo: Any) -> None:
        self._gloo = gloo

    def all_reduce(self, tensor: Tensor, op: str) -> Work:
        return self._reduce(tensor, tensor.cpu(), op, slice(None))

    def reduce_scatter(self, out: Tensor, tensor: Tensor, op: str) -> Work:
        start = self._gloo.rank() * len(out)
        return self._reduce(out, tensor.to("cpu", copy=True), op, slice(start, start + len(out)))

    def _reduce(self, out: Tensor, staged: Tensor, op: str, part: slice) -> Work:
        if op == "avg" and not staged.is_floating_point():
            raise DTypeError(f"an average needs floating-point tensors, not {staged.dtype}")
        if staged.is_floating_point() and staged.itemsize < 4:
            staged = staged.float()  # So that the result is rounded once, not once for each rank.
        elif staged.dtype is torch.int16:
            staged = staged.int()  # gloo has no int16.
        work = self._gloo.allreduce([staged], REDUCTIONS["sum" if op == "avg" else op])
        if op == "avg":
            work = Work([work], [lambda: staged.div_(self._gloo.size())])
        return _then_copy(work, out, staged[part])

    def broadcast(self, tensor: Tensor, root: int) -> Any:
        if root == self._gloo.rank():
            return self._gloo.broadcast(tensor.cpu(), root)
        staged = _landing(tensor)
        return _then_copy(self._gloo.broadcast(staged, root), tensor, staged)

    def all_gather(self, out: Tensor, tensor: Tensor) -> Work:
        staged = _landing(out)
        parts = list(staged.view(self._gloo.size(), len(tensor)))
        return _then_copy(self._gloo.allgather([parts], [tensor.cpu()]), out, staged)

    def all_to_all(
        self, out: Tensor, tensor: Tensor, out_counts: list[int], counts: list[int]
    ) -> Work:
        staged = _landing(out)
        work = self._gloo.alltoall_base(staged, tensor.cpu(), out_counts, counts)
        return _then_copy(work, out, staged)

    def send(self, tensor: Tensor, peer: int, tag: int) -> Any:
        return self._gloo.send([tensor.cpu()], peer, tag)

    def recv(self, tensor: Tensor, peer: int, tag: int) -> Work:
        staged = _landing(tensor)
        return _then_copy(self._gloo.recv([staged], peer, tag), tensor, staged)


class PluginCollectives:
    """A plugin's own, from `backend.collectives`. The host serves any that it lacks."""

    def __init__(self, own: Any, host: HostCollectives) -> None:
        self._own, self._host = own, host

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if not hasattr(self._own, name):
            return getattr(self._host, name)

        def call(*args: Any) -> Work:
            lowered = [unwrap(arg) if isinstance(arg, Tensor) else arg for arg in args]
            if name != "send":
                lowered[0].storage.touch()
            # The step keeps the tensors from the allocator until the plugin has finished.
            return Work([getattr(self._own, name)(*lowered)], [lowered.clear])

        return call

    def close(self) -> None:
        if hasattr(self._own, "close"):
            self._own.close()
