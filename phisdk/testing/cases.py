"""A case: calls to check in order, and the script that repeats them."""

from __future__ import annotations

import inspect
import re
from dataclasses import dataclass
from typing import Any

from phisdk.core.dtype import DataType
from phisdk.core.layout import DataLayout
from phisdk.core.place import Place
from phisdk.dispatch.op import Op
from phisdk.dispatch.params import Role
from phisdk.dispatch.samples import TESTED, Data, Sample
from phisdk.testing.calls import Arguments
from phisdk.testing.given import Given

CHECKS = {
    "runtime": "memory, copies, ordering, threads, running out of memory, leaks",
    "programs": "with a compiler: random small programs, at several sizes and with new weights",
    "compiled": "with a compiler: the ops that it claims, each as a compiled program",
    "samples": "each op's declared samples",
    "strides": "shifted, transposed, channels-last, gapped and expanded inputs",
    "out": "writing into a view, and in place",
    "empty": "tensors with no elements",
    "tails": "lengths around and between block sizes",
    "special": "NaN, infinities, zeros, and integers that floats cannot hold",
    "mixed": "operands of different dtypes",
    "repeat": "later calls with other values and attributes",
    "hazards": "inputs on which backends are known to go wrong",
    "limits": "a batch of more than 65,535",
    "reference": "on cpu alone: against float64, and against each decomposition",
    "large": "only on request: addresses past 2**31, and cycling the device's whole memory",
}
DEFAULT_CHECKS = tuple(name for name in CHECKS if name != "large")


@dataclass
class Case:
    label: str
    calls: list[Arguments]
    """The keyword arguments of `check`, for each call."""
    may_refuse: bool = False
    """Whether a `LimitError` is as good as the right answer."""

    def script(self, place: Place, op: Op) -> str:
        lines, imports = [], {"from phisdk.testing import Given, check"}
        for arguments in self.calls:
            lines += ["check(", f"    {str(place)!r}, {op.name!r},"]
            lines += [f"    {name}={_code(value)}," for name, value in arguments.items()]
            lines += [")"]
            functions = filter(inspect.isfunction, arguments.values())
            imports |= {f"from {f.__module__} import {f.__name__}" for f in functions}
        body = "\n".join(lines)
        if re.search(r"\b(inf|nan)\b", body):
            imports.add("from math import inf, nan")
        return "\n".join([*sorted(imports), "", body, ""])


def _code(value: Any) -> str:
    if inspect.isfunction(value):
        return value.__name__
    return repr(value.name if isinstance(value, (DataType, DataLayout)) else value)


def arguments_of(sample: Sample, op: Op, dtype: DataType) -> dict[str, Any]:
    """A declared sample in `dtype`, with a `Given` for each tensor."""
    seeds = iter(range(1000))

    def described(value: Any) -> Any:
        if isinstance(value, list):
            return [described(item) for item in value]
        value = Data(value) if isinstance(value, tuple) else value
        if not isinstance(value, Data):
            return value
        fields: dict[str, Any] = vars(value) | {"dtype": value.dtype or dtype}
        return Given(**fields, seed=next(seeds))

    tensors = {param.name for param in op.inputs if param.role is not Role.SCALAR}
    named = dict(zip((param.name for param in op.params), sample.args, strict=False))
    return {
        name: described(value) if name in tensors else dtype if value is TESTED else value
        for name, value in (named | sample.kwargs).items()
    }
