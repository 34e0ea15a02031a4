"""Fixed addresses for a region's buffers, for compilers that record them."""

from __future__ import annotations

from typing import NamedTuple

from phisdk.graph.memory import last_uses, peak_bytes
from phisdk.graph.program import Buffer, Program, Value

ALIGNMENT = 128
_BORROWED_OUTPUTS = 4


class Workspace(NamedTuple):
    """Scratch memory of `nbytes`, and where each buffer of a region lies."""

    nbytes: int
    addresses: dict[Buffer, tuple[int, int]]
    extra: int
    """How many more bytes are held at the peak than if the launches ran one by one."""

    def address(self, value: Value) -> tuple[int, int]:
        """Which of (*outputs, *inputs, scratch) holds a value, and how many bytes in."""
        position, start = self.addresses[value.buffer]
        return position, start + value.start


def plan_workspace(program: Program) -> Workspace:
    """Intermediates share memory by lifetime, first of all that of outputs yet to be written."""
    given = [*program.outputs, *program.inputs.values()]
    addresses = {value.buffer: (at, -value.start) for at, value in enumerate(given)}
    last = last_uses(program)
    born = {value.buffer: at for at, node in enumerate(program.nodes) for value in node.made}
    largest = sorted(enumerate(program.outputs), key=lambda pair: -pair[1].meta.nbytes)
    bins = [(at, x.meta.nbytes, born[x.buffer]) for at, x in largest[:_BORROWED_OUTPUTS]]
    bins.append((len(given), 2**63, len(program)))
    tenants: dict[int, list[tuple[int, int, int]]] = {at: [] for at, _, _ in bins}
    nbytes = 0
    for now, node in enumerate(program.nodes):
        for value in node.made:
            if value.buffer in addresses:
                continue
            size, until = value.meta.nbytes, last[value.buffer]
            for home, capacity, needed in bins:
                if until < needed and size <= capacity:
                    tenants[home] = sorted(x for x in tenants[home] if x[2] >= now)
                    if (start := _first_gap(tenants[home], size)) + size <= capacity:
                        break
            tenants[home].append((start, start + size, until))
            addresses[value.buffer] = home, start
            nbytes = max(nbytes, start + size) if home == len(given) else nbytes
    held = nbytes + sum(value.meta.nbytes for value in program.outputs)
    stepwise = peak_bytes(program).total()
    return Workspace(nbytes, addresses, held - stepwise)


def _first_gap(tenants: list[tuple[int, int, int]], size: int) -> int:
    position = 0
    for start, end, _ in tenants:
        if position + size <= start:
            break
        position = max(position, -(-end // ALIGNMENT) * ALIGNMENT)
    return position
