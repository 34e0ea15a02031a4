"""Nodes that will be one kernel, and when two such groups can be one."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from phisdk.core.place import Place
from phisdk.core.shapes import Shape, same_strides, strides_in_order
from phisdk.graph.indexing import recast
from phisdk.graph.members import Access, Member, counting
from phisdk.graph.program import Buffer

MOST_MEMBERS = 48
MOST_TENSORS = 20
LONGEST_ROW = 1 << 15
"""A longer reduction has few rows to share out, so no other full-size result waits for it."""
_PROLOGUE_REPEATS = 64
"""How often a product may read each element of an operand that it also has to compute."""
_CHEAP = frozenset(
    ["add", "sub", "mul", "neg", "square", "copy", "full", "iota", "where", "cat", "pad", "flip"]
)


@dataclass(eq=False, slots=True)
class Group:
    """Every access of its members has strides over `shape`. Reductions run over `axes`."""

    place: Place
    shape: Shape
    axes: Shape
    members: list[Member]
    loads: set[Access]
    """What it reads from memory."""
    stores: dict[Buffer | None, Access]
    updates: set[Buffer | None]
    """The buffers among `stores` that exist already."""

    @classmethod
    def of(cls, member: Member) -> Group:
        node, form = member.node, member.form
        loads = {x for x in member.loads if x.__class__ is Access and x.buffer}
        stores = {store.buffer: store for store in member.stores}
        updates: set[Buffer | None] = {value.buffer for value in node.updates}
        return cls(node.ctx.place, form.shape, form.axes, [member], loads, stores, updates)

    @property
    def has_product(self) -> bool:
        return any(member.form.is_product for member in self.members)

    def is_safe(self) -> bool:
        """Whether what it overwrites is read only at the same position, in the same pass."""
        return not self.updates or not (
            self.axes
            or any(x.buffer in self.updates and x != self.stores[x.buffer] for x in self.loads)
        )

    def moved(self, anchor: Access, shape: Shape, view: Access) -> Group | None:
        """The group over `shape`, where `view` reaches the elements that `anchor` does here."""
        offset = view.offset - anchor.offset
        new: dict[Access, Access] = {}
        rows = Access(None, anchor.dtype, self._row_numbers(), 0)
        for access in (*self._accesses(), *([rows] if self.axes else ())):
            if access not in new:
                found = recast(
                    shape, view.strides, offset, self.shape, anchor.strides, access.strides
                )
                if found is None:
                    return None
                new[access] = access._replace(strides=found[0], offset=access.offset + found[1])
        members = [
            member._replace(
                loads=[new[x] if x.__class__ is Access else x for x in member.loads],
                stores=[new[x] for x in member.stores],
            )
            for member in self.members
        ]
        axes = _repeated(shape, new[rows].strides) if self.axes else ()
        stores = {buffer: new[store] for buffer, store in self.stores.items()}
        loads = {new[load] for load in self.loads}
        return Group(self.place, shape, axes, members, loads, stores, self.updates)

    def _row_numbers(self) -> Shape:
        return counting(self.shape, [dim for dim in range(len(self.shape)) if dim not in self.axes])

    def _accesses(self) -> Iterator[Access]:
        for member in self.members:
            yield from (x for x in member.loads if x.__class__ is Access)
            yield from member.stores


def merged(producer: Group, reader: Group, private: bool) -> Group | None:
    """One group for both. `private` says that nothing else needs the producer's results."""
    if (
        producer.place is not reader.place
        or len(producer.members) + len(reader.members) > MOST_MEMBERS
    ):
        return None
    links = [load for load in reader.loads if load.buffer in producer.stores]
    if not links or any(load.span for load in links):
        return None
    if not _keeps_products_tiled(producer, reader, private):
        return None
    load = max(links, key=lambda x: (-x.strides.count(0), x.strides, x.offset))
    for first, second in _aligned(producer, reader, load, private):
        if first and second and (joined := _joined(first, second, private)):
            return joined
    return None


def _keeps_products_tiled(producer: Group, reader: Group, private: bool) -> bool:
    """A product takes in pointwise work on its operands and its result, and other products."""
    if producer.has_product:
        return reader.has_product or not reader.axes
    return not reader.has_product or (private and not producer.axes)


def _aligned(
    producer: Group, reader: Group, load: Access, private: bool
) -> Iterator[tuple[Group | None, Group | None]]:
    """The ways to bring both groups into one space."""
    store = producer.stores[load.buffer]
    if load.dtype is not store.dtype:
        return
    if producer.shape == reader.shape and load == store:
        yield producer, reader
        return
    read, written = _extent(reader.shape, load.strides), _extent(producer.shape, store.strides)
    whole = read == written and read > 0 and load.offset == store.offset
    broadcast = bool(_repeated(reader.shape, load.strides))
    by_row = bool(_repeated(producer.shape, store.strides))
    if whole and not broadcast and not (by_row and reader.axes):
        yield producer, reader.moved(load, producer.shape, store)
    if by_row:
        return
    one_to_one = whole and not broadcast
    covers_checks = whole or not any(member.form.checks for member in producer.members)
    can_repeat = private and not producer.axes and covers_checks
    if one_to_one or (can_repeat and _is_worth_repeating(producer, reader, load)):
        yield producer.moved(store, reader.shape, load), reader


def _is_worth_repeating(producer: Group, reader: Group, load: Access) -> bool:
    size = math.prod(reader.shape)
    if reader.has_product and any(load.strides[dim] for dim in reader.axes):
        return size <= _PROLOGUE_REPEATS * math.prod(producer.shape)
    if reader.has_product:  # It is computed once for each sum, not for each term.
        size //= math.prod(reader.shape[dim] for dim in reader.axes)
    cheap = all(member.node.name in _CHEAP for member in producer.members)
    return cheap or size <= max(math.prod(producer.shape), 4096)


def _joined(producer: Group, reader: Group, private: bool) -> Group | None:
    axes, stores = producer.axes or reader.axes, producer.stores
    if reader.axes and reader.axes != axes:
        return None
    is_long = math.prod(producer.shape[dim] for dim in axes) > LONGEST_ROW
    if is_long or producer.has_product:
        by_row = all(_repeated(reader.shape, x.strides) for x in reader.stores.values())
        if not by_row or not (private or producer.axes):
            return None
    loads = set(producer.loads)
    for load in reader.loads:
        if load.buffer not in stores:
            loads.add(load)
        elif load != stores[load.buffer]:
            return None
    if any(stores.get(buffer, store) != store for buffer, store in reader.stores.items()):
        return None
    members = producer.members + reader.members
    updates = producer.updates | (reader.updates - stores.keys())
    stores = stores | reader.stores
    group = Group(producer.place, producer.shape, axes, members, loads, stores, updates)
    return group if len(loads) <= MOST_TENSORS and group.is_safe() else None


@lru_cache(maxsize=4096)
def _repeated(shape: Shape, strides: Shape) -> Shape:
    return tuple(dim for dim, size in enumerate(shape) if size > 1 and not strides[dim])


@lru_cache(maxsize=4096)
def _extent(shape: Shape, strides: Shape) -> int:
    """How many elements an access reaches, if they have no gaps and no overlap; else 0."""
    sizes = tuple(size if step else 1 for size, step in zip(shape, strides, strict=True))
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    return math.prod(sizes) * same_strides(sizes, strides, strides_in_order(sizes, order))
