"""Which ops a backend runs in which dtypes, found by selecting for each op's samples."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from phisdk.core.dtype import DataType
from phisdk.core.errors import DTypeError
from phisdk.core.meta import TensorMeta
from phisdk.core.place import Place
from phisdk.dispatch.discovery import get_backend, get_runtime
from phisdk.dispatch.explain import Explanation, explain
from phisdk.dispatch.op import OPS, Op, find_op
from phisdk.dispatch.samples import Sample
from phisdk.dispatch.tracing import placeholder

LEVELS = ("native", "decomposed", "fallback")


def explain_sample(op: Op, sample: Sample, dtype: DataType, place: Place) -> Explanation:
    def stand_in(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return placeholder(TensorMeta(place, DataType(value.dtype), value.shape))
        return [stand_in(item) for item in value] if isinstance(value, list) else value

    drawn = sample.draw(op, dtype, np.random.default_rng(0))
    arguments = {name: stand_in(value) for name, value in drawn.items()}
    if any(param.name == "place" for param in op.attrs):
        arguments["place"] = place
    return explain(op, **arguments)


def _level(explanation: Explanation) -> str:
    route = explanation.choice.route
    if route == "rewrite":
        return max(map(_level, explanation.parts), key=LEVELS.index, default="native")
    return {"decomposition": "decomposed", "fallback": "fallback"}.get(route, "native")


def kernels(place: str | Place, ops: Iterable[Any] | None = None) -> dict[str, dict[str, str]]:
    """For each op and dtype: "native", "decomposed" or "fallback", for the op's plainest call.

    A dtype that the op does not accept, or that the device cannot store, is left out.
    """
    place = Place(place)
    dtypes = get_backend(place).stores(get_runtime(place))
    table: dict[str, dict[str, str]] = {}
    for op in sorted(OPS.values() if ops is None else map(find_op, ops), key=str):
        for dtype in dtypes if op.samples else ():
            try:
                explanation = explain_sample(op, op.samples[0], dtype, place)
            except DTypeError:
                continue
            table.setdefault(op.name, {})[dtype.name] = _level(explanation)
    return table
