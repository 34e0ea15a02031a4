"""When each buffer is needed, and which can take over another's memory."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container

from phisdk.core.place import Place
from phisdk.graph.program import Buffer, Program, Value


def last_uses(program: Program) -> dict[Buffer, int]:
    """The position of the last node that needs each buffer; past the end, for an output."""
    last = {}
    for position, node in enumerate(program.nodes):
        for value in (*node.reads, *node.outputs):
            last[value.buffer] = position
    return last | dict.fromkeys(program.returned(), len(program.nodes))


def _deaths(program: Program) -> defaultdict[int, list[Value]]:
    last = last_uses(program)
    dying = defaultdict(list)
    for node in program.nodes:
        for value in node.made:
            dying[last[value.buffer]].append(value)
    for name, value in program.inputs.items():
        if name in program.spent and value.buffer in last:
            dying[last[value.buffer]].append(value)
    return dying


def peak_bytes(program: Program) -> Counter[Place]:
    """The most that a run adds to each place's memory, freeing spent inputs as it goes."""
    dying = _deaths(program)
    live: Counter[Place] = Counter()
    peak: Counter[Place] = Counter()
    for position, node in enumerate(program.nodes):
        for value in node.made:
            place = value.meta.place
            live[place] += value.meta.nbytes
            peak[place] = max(peak[place], live[place])
        for value in dying[position]:
            live[value.meta.place] -= value.meta.nbytes
    return peak


def successions(program: Program, reusable: Container[Buffer]) -> dict[Buffer, Buffer]:
    """For a buffer, the dead one of its size whose memory it takes without asking the allocator.

    Dead buffers wait only while that keeps each device below the peak that it reaches anyway.
    """
    dying, peak = _deaths(program), peak_bytes(program)
    held: Counter[Place] = Counter()
    idle: defaultdict[Place, dict[int, list[Buffer]]] = defaultdict(dict)
    heirs = {}
    for position, node in enumerate(program.nodes):
        for value in node.made:
            place, size = value.meta.place, value.meta.nbytes
            waiting = idle[place]
            if size in waiting and value.buffer in reusable:
                heirs[value.buffer] = _take(waiting, size)
                continue
            held[place] += size
            while held[place] > peak[place]:
                oldest = next(iter(waiting))
                _take(waiting, oldest)
                held[place] -= oldest
        for value in dying[position]:
            place, size = value.meta.place, value.meta.nbytes
            if value.buffer in reusable:
                idle[place].setdefault(size, []).append(value.buffer)
            else:
                held[place] -= size
    return heirs


def _take(waiting: dict[int, list[Buffer]], size: int) -> Buffer:
    buffer = waiting[size].pop()
    if not waiting[size]:
        del waiting[size]
    return buffer
