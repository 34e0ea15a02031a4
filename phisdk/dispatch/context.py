"""KernelContext: one call's place, flat inputs and outputs, and attributes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from phisdk.core.dtype import DataType
from phisdk.core.errors import DTypeError, OutOfRangeError
from phisdk.core.meta import TensorMeta
from phisdk.core.place import Place
from phisdk.core.runtime import Runtime
from phisdk.dispatch.op import Op
from phisdk.dispatch.params import REQUIRED, Param

_T = TypeVar("_T")


@dataclass(eq=False)
class KernelContext:
    """Made once for each signature, so a warm call pays nothing for it.

    `inputs` and `outputs` hold metas. An absent optional takes one slot holding None, and a list
    takes a slot for each item. A kernel that takes nothing but the context gets a copy that
    holds the data instead.
    """

    op: Op
    runtime: Runtime
    dtype: DataType
    """The dtype that selects the kernel."""
    inputs: tuple[Any, ...]
    ranges: tuple[range, ...]
    """The slots of `inputs` that each of the op's tensor arguments owns."""
    attrs: dict[str, Any]
    outputs: tuple[Any, ...]
    has_out: bool = False
    """Whether the caller supplies the outputs, rather than the plan allocating them."""
    result_dtypes: tuple[DataType, ...] = ()
    """What the op computes; a supplied output may have another dtype."""

    @property
    def place(self) -> Place:
        return self.runtime.place

    @property
    def device(self) -> Any:
        """The plugin's own `Device` object."""
        return self.runtime.device

    @cached_property
    def formula(self) -> Any:
        """The op as a `Formula`, or None if it has none."""
        return self.op.formula and self.op.formula(self)

    def input_range(self, argument: str | int) -> range:
        return self.ranges[self._position(argument)]

    def _position(self, argument: str | int) -> int:
        for position, param in enumerate(self.op.inputs):
            if argument in (position, param.name):
                return position
        names = ", ".join(param.name for param in self.op.inputs)
        raise OutOfRangeError(f"{self.op} has no input {argument!r}; it has {names}")

    def output_range(self, position: int) -> range:
        if not 0 <= position < len(self.outputs):
            raise OutOfRangeError(f"{self.op} has {len(self.outputs)} outputs, not {position + 1}")
        return range(position, position + 1)

    def input(self, argument: str | int) -> Any:
        """One argument: an item, None if absent, or a list."""
        return self.grouped(self.inputs)[self._position(argument)]

    def output(self, position: int = 0) -> Any:
        return self.outputs[self.output_range(position).start]

    def attr(self, name: str | int, kind: type[_T]) -> _T:
        """An attribute by name or position, which must be a `kind`."""
        for position, (known, value) in enumerate(self.attrs.items()):
            if name in (position, known):
                if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
                    raise DTypeError(
                        f"attribute {known!r} of {self.op} is {type(value).__name__}, "
                        f"not {kind.__name__}"
                    )
                return value
        raise OutOfRangeError(f"{self.op} has no attribute {name!r}; it has {list(self.attrs)}")

    def grouped(self, flat: Sequence[Any]) -> list[Any]:
        """Flat values regrouped as the op's tensor arguments."""
        return [
            list(flat[slots.start : slots.stop]) if param.is_list else flat[slots.start]
            for param, slots in zip(self.op.inputs, self.ranges, strict=True)
        ]

    def arguments(self, flat: Sequence[Any]) -> dict[str, Any]:
        """Keyword arguments that make this call on the values in `flat`."""
        names = (param.name for param in self.op.inputs)
        return dict(zip(names, self.grouped(flat), strict=True)) | self.attrs

    def slots(self) -> Iterator[tuple[int, Param, Any]]:
        """Position, parameter and content of every input slot that is not empty."""
        for param, slots in zip(self.op.inputs, self.ranges, strict=True):
            yield from ((i, param, self.inputs[i]) for i in slots if self.inputs[i] is not None)

    @cached_property
    def mutated(self) -> tuple[int, ...]:
        return tuple(slot for slot, param, _ in self.slots() if param.name in self.op.mutates)

    @cached_property
    def tensors(self) -> dict[int, TensorMeta]:
        """The slots whose data the op reads or writes."""
        unread = self.op.metadata_only
        return {i: m for i, p, m in self.slots() if not m.is_number and p.name not in unread}

    def is_default(self, name: str) -> bool:
        """Whether the caller left an optional argument alone."""
        param = next(param for param in self.op.params if param.name == name)
        if name not in self.attrs:
            return self.input(name) is None
        value = self.attrs[name]
        if isinstance(value, tuple) and isinstance(param.default, int):
            return set(value) <= {param.default}
        return param.default is not REQUIRED and bool(value == param.default)

    def replace(self, **changes: Any) -> KernelContext:
        return replace(self, **changes)

    def __repr__(self) -> str:
        shown = self.arguments(self.inputs).items()
        return f"{self.op}({', '.join(f'{k}={v!r}' for k, v in shown if v is not None)})"
