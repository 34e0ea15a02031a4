"""The cheapest way to give each of many things one of two labels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable

import numpy as np

FIRST, SECOND = 0, 1
"""The vertices that stand for the labels themselves. Free vertices are numbered from 2."""

_UNCUTTABLE = 2**30


def cheapest_cut(count: int, nets: Iterable[tuple[Collection[int], int]]) -> set[int]:
    """The vertices that join `FIRST`: as few as possible, at the least cost.

    A net's cost is paid once if its vertices do not all have one label.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import breadth_first_order, maximum_flow

    costs: Counter[frozenset[int]] = Counter()
    for members, cost in nets:
        net = frozenset(members)
        if cost and len(net) > 1 and not (FIRST in net and SECOND in net):
            costs[net] += cost
    # SciPy's capacities have 32 bits, so beyond half a gigabyte in all the unit grows.
    unit = costs.total() // (_UNCUTTABLE // 2) + 1
    edges = [(FIRST, SECOND, 0)]
    for net, cost in costs.items():
        capacity = -(-cost // unit)
        if len(net) == 2:
            a, b = net
            edges += [(a, b, capacity), (b, a, capacity)]
            continue
        # Lawler's gadget: every path through the net crosses one edge.
        enter, leave, count = count, count + 1, count + 2
        edges.append((enter, leave, capacity))
        for vertex in net:
            edges += [(vertex, enter, _UNCUTTABLE), (leave, vertex, _UNCUTTABLE)]
    tails, heads, capacities = np.array(edges, np.int32).T
    graph = csr_array((capacities, (tails, heads)), shape=(count, count))
    residual = graph - maximum_flow(graph, FIRST, SECOND).flow
    residual.eliminate_zeros()
    return set(breadth_first_order(residual, FIRST, return_predecessors=False).tolist())
