"""The connectionist temporal classification loss, one kernel for each time step."""

from __future__ import annotations

import math
from typing import Any

from phisdk import ops
from phisdk.core.dtype import DataType
from phisdk.core.tensor import Tensor
from phisdk.ops import scalar as s
from phisdk.ops._declare import require
from phisdk.ops.scalar import Expr
from phisdk.torch.aten._arguments import Sizes, dense_copy
from phisdk.torch.aten._table import decline_unless, lowers
from phisdk.torch.aten.indexing import checked

_NEVER = -math.inf


class _Lattice:
    """Each target's states: its labels, with a blank before, between and after them."""

    def __init__(
        self, x: Tensor, targets: Tensor, times: Sizes, lengths: Sizes, blank: int
    ) -> None:
        wide = x.dtype in (DataType.float32, DataType.float64)
        decline_unless(wide and x.ndim == 3 and x.numel, "the input is narrow, empty or malformed")
        steps, batch, classes = x.shape
        require(0 <= blank < classes, "blank must be in label range")
        require(len(times) == len(lengths) == batch, f"expected {batch} input and target lengths")
        require(min(*times, *lengths) >= 0 and max(times) <= steps, "a length is out of range")
        joined, longest = targets.ndim == 1, max(lengths)
        holds = targets.shape == (sum(lengths),) if joined else targets.shape[:-1] == (batch,)
        require(holds and longest <= targets.shape[-1], f"{targets.meta} does not suit {lengths}")
        self.times, counts = (ops.tensor(list(n), x.place)[:, None] for n in (times, lengths))
        self.last_state, slots = 2 * counts, ops.iota(longest, x.place)
        given = targets[..., :longest]
        if joined:
            starts = ops.cumsum(counts, 0) - counts
            given = ops.index(targets, [ops.where(slots < counts, starts + slots, 0)])
        self.labels = ops.full((batch, 2 * longest + 1), blank, DataType.int64, x.place)
        self.labels[:, 1::2] = ops.where(slots < counts, checked(given), blank)
        self.spread = self.labels.expand(steps, *self.labels.shape)
        self.emissions = ops.gather(x, 2, self.spread)

    def skips(self, direction: int) -> Tensor:
        """Whether each state differs from the one two before it (1) or after it (-1)."""
        padded = ops.pad(self.labels, (2, 2), -1)
        return self.labels != (padded[:, :-4] if direction > 0 else padded[:, 4:])


def _advance(stay: Expr, step: Expr, skip: Expr, skips: Expr, emission: Expr) -> Expr:
    return s.logaddexp(s.logaddexp(stay, step), s.where(skips, skip, _NEVER)) + emission


@lowers("_ctc_loss", reads_data=True)
def ctc_loss(
    x: Tensor, targets: Tensor, times: Sizes, lengths: Sizes, blank: int = 0, zeroes: bool = False
) -> tuple[Tensor, Tensor]:
    lattice = _Lattice(x, targets, times, lengths, blank)
    (batch, states), skips = lattice.labels.shape, lattice.skips(1)
    # One more step in front starts every path, and two more states spare the edge a special case.
    table = ops.full((len(x) + 1, batch, states + 2), _NEVER, x.dtype, x.place)
    table[0, :, 2] = 0
    for time in range(max(times)):
        before = table[time]
        sources = before[:, 2:], before[:, 1:-1], before[:, :-2]
        ops.fused(_advance, *sources, skips, lattice.emissions[time], out=table[time + 1, :, 2:])
    ends = lattice.last_state + ops.arange(1, 3, place=x.place)
    finals = ops.index(table, [lattice.times, ops.iota(batch, x.place)[:, None], ends])
    return -ops.logsumexp(finals, 1), dense_copy(table[1:, :, 2:].transpose(0, 1))


def _retreat(time: Expr, times: Expr, is_final: Expr, *operands: Expr) -> Expr:
    return s.where(times.eq(time + 1), s.where(is_final, operands[-1], _NEVER), _advance(*operands))


def _share(forward: Expr, backward: Expr, emission: Expr, loss: Expr) -> Expr:
    """The part of all the paths' probability that passes through a state at a time."""
    return s.where(backward.eq(_NEVER), 0, s.exp(forward + backward + loss - emission))


def _gradient(grad: Expr, x: Expr, share: Expr, loss: Expr, counted: Expr) -> Expr:
    return s.where(counted, s.where(s.isinf(loss), math.nan, (s.exp(x) - share) * grad), 0)


@lowers("_ctc_loss_backward", reads_data=True)
def ctc_loss_backward(grad: Tensor, x: Tensor, targets: Tensor, *saved: Any) -> Tensor:
    times, lengths, loss, forward, blank, zero_infinity, *_ = *saved, False
    lattice, loss = _Lattice(x, targets, times, lengths, blank), loss[:, None]
    (batch, states), skips = lattice.labels.shape, lattice.skips(-1)
    left = lattice.last_state - ops.iota(states, x.place)
    ending = lattice.times, (left == 0) | (left == 1)
    table = ops.full((len(x) + 1, batch, states + 2), _NEVER, x.dtype, x.place)
    for time in reversed(range(max(times))):
        after = table[time + 1]
        operands = after[:, :-2], after[:, 1:-1], after[:, 2:], skips, lattice.emissions[time]
        ops.fused(_retreat, time, *ending, *operands, out=table[time, :, :-2])
    shares = ops.fused(_share, forward.transpose(0, 1), table[:-1, :, :-2], lattice.emissions, loss)
    by_class = ops.scatter_(ops.zeros(x.shape, x.dtype, x.place), 2, lattice.spread, shares, True)
    counted = ops.iota(len(x), x.place)[:, None, None] < lattice.times
    counted = counted & ~ops.isinf(loss) if zero_infinity else counted
    return ops.fused(_gradient, grad[:, None], x, by_class, loss, counted)
