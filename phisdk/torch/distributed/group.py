"""torch.distributed's process group, in terms of the seven collectives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from phisdk.core.errors import InvalidArgumentError, NoKernelError
from phisdk.core.place import Place
from phisdk.dispatch.discovery import get_backend
from phisdk.torch import _private
from phisdk.torch.devices import RUNTIMES, TYPE, place_of
from phisdk.torch.distributed.collectives import REDUCTIONS, HostCollectives, PluginCollectives
from phisdk.torch.distributed.work import Arrival, Work

Tensors = Sequence[Tensor]


def _flat(tensors: Tensors) -> Tensor:
    """The elements of all `tensors` in a row: a view, if there is just one and it allows that."""
    # Through `data`, as a collective's write is no business of autograd's.
    rows = [tensor.data.resolve_conj().resolve_neg().contiguous().flatten() for tensor in tensors]
    return rows[0].as_strided(rows[0].shape, (1,)) if len(rows) == 1 else torch.cat(rows)


def _raw(flat: Tensor) -> Tensor:
    return flat.view(torch.uint8)


def _distribute(flat: Tensor, targets: Tensors) -> None:
    for target, part in zip(targets, flat.split([t.numel() for t in targets]), strict=True):
        if part.data_ptr() != target.data_ptr():
            target.data.copy_(part.view(target.shape))


def _reduction(options: Any) -> str:
    given = getattr(options, "reduceOp", options or dist.ReduceOp.SUM)
    for name, op in REDUCTIONS.items():
        if given == op:
            return name
    raise NoKernelError(f"the {TYPE} group reduces only by {', '.join(REDUCTIONS)}")


def _require_match(name: str, parts: Tensors, whole: Tensors, times: int) -> None:
    sizes = [sum(tensor.numel() for tensor in side) for side in (parts, whole)]
    kinds = {(tensor.dtype, tensor.device) for tensor in (*parts, *whole)}
    if sizes[0] * times != sizes[1] or len(kinds) > 1:
        raise InvalidArgumentError(
            f"{name} needs one dtype, one device, and {times} times {sizes[0]} elements on the "
            f"larger side; it got {sizes[1]} elements and {sorted(map(str, kinds))}"
        )


class PhiGroup(dist.ProcessGroup):
    """Takes tensors on any phi device, and on the CPU."""

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._store, self._timeout = store, timeout
        self._gloo = dist.ProcessGroupGloo(dist.PrefixStore("host", store), rank, size, timeout)
        self._host = HostCollectives(self._gloo)
        self._plugins: dict[Place, PluginCollectives] = {}
        self._routes: dict[tuple[str, int], bool] = {}
        """By backend and peer, whether messages go by the plugin."""
        self._coalesced: list[Work] | None = None
        _private.set_cpu_backend(self, self._gloo)

    def getBackendName(self) -> str:
        return TYPE

    def _get_backend(self, device: Any) -> Any:
        """For Python callers, who ask what it supports. C++ must never give gloo a phi tensor."""
        return self._gloo

    def shutdown(self) -> None:
        while self._plugins:
            self._plugins.popitem()[1].close()
        super().shutdown()

    def _via(self, tensor: Tensor) -> Any:
        if tensor.device.type != TYPE:
            return self._host
        place = place_of(tensor.device)
        factory = get_backend(place).make_collectives
        if factory and place not in self._plugins:
            store = dist.PrefixStore(f"{place.backend}/{len(self._plugins)}", self._store)
            own = factory(place, store, self.rank(), self.size(), self._timeout)
            self._plugins[place] = PluginCollectives(own, self._host)
        return self._plugins.get(place, self._host)

    def _between(self, tensor: Tensor, peer: int) -> Any:
        """Who carries messages to and from `peer`.

        A plugin may wait for every rank when it connects, and only two are sure to come here. So
        the first of the two looks whether the plugin is connected, and decides for both, for good.
        """
        if not self._plugin_may_send(tensor):
            return self._host
        place = place_of(tensor.device)
        if (place.backend, peer) not in self._routes:
            choice = "plugin" if place in self._plugins or self.size() == 2 else "host"
            key = f"route/{place.backend}/{min(self.rank(), peer)}/{max(self.rank(), peer)}"
            decided = self._store.compare_set(key, "", choice)
            self._routes[place.backend, peer] = decided == b"plugin"
        return self._via(tensor) if self._routes[place.backend, peer] else self._host

    def _plugin_may_send(self, tensor: Tensor) -> bool:
        if tensor.device.type != TYPE:
            return False
        factory = get_backend(place_of(tensor.device)).make_collectives
        return hasattr(factory, "send") if isinstance(factory, type) else factory is not None

    def _started(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _into(self, targets: Tensors, start: Callable[[Tensor], Any]) -> Work:
        """Run a collective that fills one flat tensor, and hand that out to `targets`."""
        flat = _flat(targets)
        return self._started(Work([start(flat)], [partial(_distribute, flat, targets)], targets))

    def _start_coalescing(self, device: Any) -> None:
        """Each call still starts at once, and the end of the block stands for them all."""
        self._coalesced = []

    def _end_coalescing(self, device: Any) -> Work:
        started, self._coalesced = self._coalesced or [], None
        return Work(started)

    def barrier(self, opts: Any = None) -> Work:
        for runtime in RUNTIMES:
            runtime.synchronize()
        return Work([self._gloo.barrier(opts or dist.BarrierOptions())])

    # Reductions

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        if any(tensor.is_sparse for tensor in tensors):
            return self._allreduce_sparse(tensors, opts)
        _require_match("all_reduce", tensors, tensors, 1)
        return self._into(tensors, lambda flat: self._via(flat).all_reduce(flat, _reduction(opts)))

    allreduce_coalesced = allreduce

    def _allreduce_sparse(self, tensors: Tensors, opts: Any) -> Work:
        """Ranks hold different rows, which gloo gathers and merges on the host."""
        if len(tensors) > 1 or _reduction(opts) != "sum":
            raise NoKernelError(f"the {TYPE} group reduces one sparse tensor at a time, by sum")
        staged = tensors[0].detach().to("cpu", copy=True)
        reducing = self._gloo.allreduce([staged])
        store = torch.no_grad()(lambda: tensors[0].copy_(staged))
        return self._started(Work([reducing], [store], tensors))

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        is_root = opts.rootRank == self.rank()
        return self.allreduce(tensors if is_root else [t.clone() for t in tensors], opts)

    def reduce_scatter(self, outs: Tensors, parts: Sequence[Tensors], opts: Any = None) -> Work:
        _require_match("reduce_scatter", outs, parts[0], self.size())
        source, op = _flat(parts[0]), _reduction(opts)
        return self._into(outs, lambda flat: self._via(flat).reduce_scatter(flat, source, op))

    def reduce_scatter_single(self, out: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter([out], [[tensor]], opts)

    def reduce_scatter_single_coalesced(
        self, outs: Tensors, tensors: Tensors, opts: Any = None
    ) -> Work:
        return Work(map(partial(self.reduce_scatter_single, opts=opts), outs, tensors), (), outs)

    # Movement, as bytes

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        return self._into(
            tensors, lambda flat: self._via(flat).broadcast(_raw(flat), opts.rootRank)
        )

    def allgather(self, outs: Sequence[Tensors], tensors: Tensors, opts: Any = None) -> Work:
        if len({out.numel() for out in outs[0]}) > 1:
            return self.alltoall(outs[0], [tensors[0]] * self.size())
        return self._gather_all(outs[0], tensors)

    def allgather_coalesced(
        self, outs: Sequence[Tensors], tensors: Tensors, opts: Any = None
    ) -> Work:
        """`outs` has a list like `tensors` for each rank."""
        sizes = [tensor.numel() for tensor in tensors]
        if [[out.numel() for out in row] for row in outs] != [sizes] * self.size():
            raise InvalidArgumentError(
                f"all_gather_coalesced needs {self.size()} lists of tensors of {sizes} elements"
            )
        return self._gather_all([out for row in outs for out in row], tensors)

    def _gather_all(self, outs: Tensors, tensors: Tensors) -> Work:
        _require_match("all_gather", tensors, outs, self.size())
        source = _raw(_flat(tensors))
        return self._into(outs, lambda flat: self._via(flat).all_gather(_raw(flat), source))

    def all_gather_single(self, out: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.allgather([[out]], [tensor])

    def all_gather_single_coalesced(
        self, outs: Tensors, tensors: Tensors, opts: Any = None
    ) -> Work:
        return Work(map(self.all_gather_single, outs, tensors), (), outs)

    def alltoall(self, outs: Tensors, tensors: Tensors, opts: Any = None) -> Work:
        return self._exchange(outs, tensors, [t.nbytes for t in outs], [t.nbytes for t in tensors])

    def all_to_all_single(
        self, out: Tensor, tensor: Tensor, out_rows: list[int], rows: list[int], opts: Any = None
    ) -> Work:
        return self._exchange(
            [out], [tensor], self._split(out, out_rows), self._split(tensor, rows)
        )

    def _split(self, tensor: Tensor, rows: list[int]) -> list[int]:
        """Bytes for each rank."""
        rows = rows or [len(tensor) // self.size()] * self.size()
        if sum(rows) != len(tensor) or min(rows) < 0:
            raise InvalidArgumentError(f"all_to_all cannot split {len(tensor)} rows as {rows}")
        return [count * tensor.nbytes // max(len(tensor), 1) for count in rows]

    def _exchange(
        self, outs: Tensors, tensors: Tensors, out_counts: list[int], counts: list[int]
    ) -> Work:
        if not len(out_counts) == len(counts) == self.size():
            raise InvalidArgumentError(f"expected one part for each of the {self.size()} ranks")
        if out_counts[self.rank()] != counts[self.rank()]:
            raise InvalidArgumentError("the part that a rank sends itself must fit its output")
        source = _raw(_flat(tensors))
        exchange = self._via(source).all_to_all
        return self._into(outs, lambda flat: exchange(_raw(flat), source, out_counts, counts))

    def _only_for(self, rank: int, tensor: Tensor) -> list[Tensor]:
        return [tensor if rank == other else tensor.new_empty(0) for other in range(self.size())]

    def gather(self, outs: Sequence[Tensors], tensors: Tensors, opts: Any) -> Work:
        parts = self._only_for(opts.rootRank, tensors[0])
        return self.alltoall(outs[0] if outs else self._only_for(-1, tensors[0]), parts)

    def gather_single(self, out: Tensor, tensor: Tensor, opts: Any) -> Work:
        is_root = opts.rootRank == self.rank()
        outs = [list(out.view(self.size(), *tensor.shape))] if is_root else []
        return self.gather(outs, [tensor], opts)

    def scatter(self, outs: Tensors, parts: Sequence[Tensors], opts: Any) -> Work:
        targets = self._only_for(opts.rootRank, outs[0])
        return self.alltoall(targets, parts[0] if parts else self._only_for(-1, outs[0]))

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        flat = _flat(tensors)
        return self._started(Work([self._between(flat, peer).send(_raw(flat), peer, tag)]))

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._into(
            tensors, lambda flat: self._between(flat, peer).recv(_raw(flat), peer, tag)
        )

    def recv_anysource(self, tensors: Tensors, tag: int) -> Any:
        if self._plugin_may_send(tensors[0]):
            raise NoKernelError("a plugin's own collectives receive only from a named rank")
        staged = torch.empty(tensors[0].shape, dtype=tensors[0].dtype, device="cpu")
        return self._started(Arrival(self._gloo.recv_anysource([staged], tag), tensors[0], staged))

    # The names of torch 2.11
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    alltoall_base = all_to_all_single
