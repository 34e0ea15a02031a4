"""Which bytes cross when the readers of a buffer are elsewhere."""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter

from phisdk.core.place import Place
from phisdk.graph.indexing import compact
from phisdk.graph.program import Value


def cargo_for(views: Iterable[Value]) -> dict[Value, Value]:
    """For each view of one buffer, what is moved for it. Views that overlap share one move."""
    views = dict.fromkeys(views)
    if len(views) == 1 and all(view.meta.is_dense for view in views):
        return {view: view for view in views}
    clusters: list[list[Value]] = []
    end = 0
    for view in sorted(views, key=attrgetter("meta.dtype.name", "start")):
        if not clusters or view.start >= end or view.meta.dtype is not clusters[-1][0].meta.dtype:
            clusters.append([])
            end = 0
        clusters[-1].append(view)
        end = max(end, view.end)
    found: dict[Value, Value] = {}
    for cluster in clusters:
        parts, first = list(map(compact, cluster)), cluster[0]
        span = (max(view.end for view in cluster) - first.start) // first.meta.dtype.itemsize
        if sum(part.meta.numel for part in set(parts)) < span:
            found.update(zip(cluster, parts, strict=True))
            continue
        covering = (part for part in parts if part.meta.is_dense and part.meta.numel == span)
        hull = next(covering, None) or first.seen_as(first.meta.view((span,)))
        found.update(dict.fromkeys(cluster, hull))
    return found


def landing(cargo: Value, place: Place) -> Value:
    return Value.fresh(cargo.meta.like(place))


def arrived(view: Value, cargo: Value, landed: Value) -> Value:
    """`view`, in the copy of its cargo."""
    meta = view.meta
    if cargo.meta.is_dense:
        return Value(landed.buffer, meta.at(landed.meta.place), view.offset - cargo.offset)
    strides = (
        new if old else 0 for new, old in zip(landed.meta.strides, meta.strides, strict=True)
    )
    return landed.seen_as(landed.meta.view(meta.shape, tuple(strides)))
