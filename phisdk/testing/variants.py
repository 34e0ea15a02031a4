"""Cases derived from an op's declared samples."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from phisdk.core.dtype import FLOAT8, DataType, Kind
from phisdk.core.errors import PhiError
from phisdk.core.place import CPU, Place
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.discovery import get_backend, get_runtime
from phisdk.dispatch.kernel import Kernel
from phisdk.dispatch.op import Op
from phisdk.dispatch.selection import Choice, select
from phisdk.testing.calls import Arguments, context_of, givens, mapped
from phisdk.testing.cases import Case, arguments_of
from phisdk.testing.given import Given
from phisdk.testing.hazards import hazards
from phisdk.tools.missing import calls_of, leaves

_FLOATS = (0, -0.0, 1, -1, 0.5, -2.5, 2, 1e-3, 12, -12, 100, -100, math.inf, -math.inf, math.nan)
_INTEGERS = (1, -1, 2, -2, 3, -7, 7, 100, 2**24 + 1, -(2**24) - 1, 2**53 + 1, -(2**53) - 1)
_TAILS = (257, 1, 64, 4099)
_ALIGNMENT = 64
_BATCH = 65_537
_MOST_ELEMENTS = 75_000


class Variants:
    """The cases for one op in one dtype.

    Once `thorough` is set, every sample is varied in every way. Otherwise only the richest is.
    """

    def __init__(self, place: Place, op: Op, dtype: DataType) -> None:
        self.place, self.op, self.dtype, self.thorough = place, op, dtype, False
        self.stored = get_backend(place).stores(get_runtime(place))

    def context(self, arguments: Arguments) -> KernelContext | None:
        """None if the op or the device does not take such arguments."""
        if any(given.dtype not in self.stored for given in givens(arguments)):
            return None
        call = {
            name: v for name, v in arguments.items() if name not in ("out", "against", "compiled")
        }
        try:
            return context_of(self.op, call, self.place)
        except PhiError:
            return None

    def accepted_samples(self) -> Iterator[tuple[str, Arguments]]:
        for number, sample in enumerate(self.op.samples, 1):
            arguments = arguments_of(sample, self.op, self.dtype)
            tested = [given.dtype for given in givens(arguments)]
            tested += [value for value in arguments.values() if isinstance(value, DataType)]
            if (ctx := self.context(arguments)) and self.dtype in (*tested, ctx.dtype):
                yield f"sample {number}", arguments

    @cached_property
    def samples(self) -> dict[str, Arguments]:
        """The op's own, and the same at round sizes where only those reach some kernel."""
        samples = dict(self.accepted_samples())
        if any(kernel.supports for kernel in get_backend(self.place).kernels(self.op)):
            reached = {None, *map(self.kernel_for, samples.values())}
            for label, arguments in list(samples.items()):
                aligned = _aligned(arguments)
                kernel = self.kernel_for(aligned)
                if kernel not in reached and _elements(aligned) <= _MOST_ELEMENTS:
                    reached.add(kernel)
                    samples[f"{label}, aligned"] = aligned
        return samples

    def kernel_for(self, arguments: Arguments) -> Kernel | None:
        ctx = self.context(arguments)
        while ctx and (choice := select(ctx)).route == "rewrite" and choice.function:
            ctx = next((c for c in calls_of(ctx, choice.function) if c.op is self.op), None)
        return choice.kernel if ctx else None

    @cached_property
    def choices(self) -> dict[str, Choice]:
        return {
            label: select(context_of(self.op, arguments, self.place))
            for label, arguments in self.samples.items()
        }

    @cached_property
    def varied(self) -> dict[str, Arguments]:
        def richness(label: str) -> tuple[int, ...]:
            found, route = givens(self.samples[label]), self.choices[label].route
            sizes = sum(size > 1 for given in found for size in given.shape)
            return route != "fallback", route != "decomposition", len(found), sizes

        labels = self.samples if self.thorough else [max(self.samples, key=richness)]
        return {label: self.samples[label] for label in labels}

    @cached_property
    def promotes(self) -> bool:
        """Whether this dtype only ever becomes a float, as an integer does in `exp`."""
        contexts = filter(None, map(self.context, self.samples.values()))
        return self.dtype.kind < Kind.FLOAT and all(c.dtype.kind >= Kind.FLOAT for c in contexts)

    def cases(self, checks: Collection[str]) -> Iterator[Case]:
        makers: dict[str, Callable[[Arguments], Iterator[Case]]] = {
            "strides": self._strides, "out": self._out, "empty": self._empty, "tails": self._tails,
            "special": self._special, "mixed": self._mixed, "repeat": self._repeat,
            "reference": self._reference,
        }  # fmt: skip
        made: list[Case] = []
        for check, make in makers.items():
            for label, arguments in self.varied.items() if check in checks else ():
                made += [Case(f"{label}, {case.label}", case.calls) for case in make(arguments)]
        if "limits" in checks and self.thorough:
            made += self._limits()
        if "hazards" in checks:
            made += hazards(self.op, self.dtype)
        seen = {repr([arguments]) for arguments in self.samples.values()}
        for case in made:
            if repr(case.calls) not in seen and all(map(self.context, case.calls)):
                seen.add(repr(case.calls))
                yield case

    def _strides(self, arguments: Arguments) -> Iterator[Case]:
        layouts = ["transposed", "gapped"] + [
            "shifted",
            "channels_last",
            "expanded",
        ] * self.thorough
        if "expanded" in layouts and self.op.mutates and self.op.output_count:
            layouts.remove("expanded")  # A batch with no variance has ill-conditioned statistics.
        for layout in layouts:

            def laid_out(given: Given, layout: str = layout) -> Given:
                rank = {"transposed": 2, "channels_last": 3, "expanded": 1}.get(layout, 0)
                unfit = len(given.shape) < rank or (layout == "expanded" and given.unique)
                return given if unfit else replace(given, layout=layout)

            kept = {n: arguments[n] for n in self.op.mutates if n in arguments}
            changed = mapped(arguments, laid_out) | (kept if layout == "expanded" else {})
            yield Case(layout, [changed])
        names = [name for name, value in arguments.items() if isinstance(value, Given)]
        if self.thorough and len(names) > 1 and len(arguments[names[1]].shape) > 1:
            second = replace(arguments[names[1]], layout="transposed")
            yield Case(f"{names[1]} transposed", [{**arguments, names[1]: second}])

    def _out(self, arguments: Arguments) -> Iterator[Case]:
        if not self.op.output_count:
            return
        for layout in ["gapped", "shifted", "transposed"] if self.thorough else ["shifted"]:
            yield Case(f"{layout} out", [{**arguments, "out": layout}])
        # At a size that no other case has, this is the kernel's very first call.
        fresh = _resized(arguments, -1, 41)
        ctx, (name, first) = self.context(fresh), next(iter(fresh.items()))
        fits = ctx and isinstance(first, Given) and first.meta(self.place) is ctx.outputs[0]
        if self.op.pointwise and fits:
            yield Case("in place", [{**fresh, "out": name}])

    def _empty(self, arguments: Arguments) -> Iterator[Case]:
        for dim in (-1, 0) if self.thorough else (-1,):
            yield Case(f"dimension {dim} empty", [_resized(arguments, dim, 0)])

    def _tails(self, arguments: Arguments) -> Iterator[Case]:
        sizes = [(-1, size) for size in _TAILS] + [(0, 130)]
        for dim, size in sizes if self.thorough else sizes[:1]:
            resized = _resized(arguments, dim, size)
            if _elements(resized) <= _MOST_ELEMENTS:
                yield Case(f"dimension {dim} of {size}", [resized])
        if self.op.rows and self.dtype.kind < Kind.COMPLEX:
            # Padding with zeros shows only when every real element is on one side of it.
            for label, low, high in ("negative", -4, -1), ("positive", 1, 4):
                yield Case(label, [_with_first(_resized(arguments, -1, 20), low=low, high=high)])

    def _limits(self) -> Iterator[Case]:
        """The sample of highest rank, with a huge first dimension and tiny others."""
        if self.op.pointwise and not self.op.primitive:
            return
        by_rank = {}
        for label, sample in self.samples.items():
            batch = _resized(sample, 0, _BATCH)
            rank = len(givens(batch)[0].shape) if givens(batch) else 0
            for dim in range(1, rank):
                smaller = _resized(batch, dim, 2)
                batch = smaller if self.context(smaller) else batch
            ctx = self.context(batch)
            if ctx and rank > 1 and not (self.op.rows and 0 in self.op.rows(ctx)):
                sizes = [_elements(batch), *(meta.numel for meta in ctx.outputs)]
                if max(sizes) <= 32 * _BATCH and self.choices[label].route != "fallback":
                    by_rank[rank] = Case(f"{label}, batch of {_BATCH}", [batch], may_refuse=True)
        if by_rank:
            yield by_rank[max(by_rank)]

    def _special(self, arguments: Arguments) -> Iterator[Case]:
        ctx, found = self.context(arguments), givens(arguments)
        if not ctx or not found or self.dtype.kind in (Kind.BOOL, Kind.COMPLEX):
            return
        values = _special_values(self.dtype)
        if self.op.pointwise and ctx.outputs[0].dtype in (self.dtype, DataType.bool):
            # Each operand varies along its own axis, so that every combination occurs.
            ranks = iter(range(len(found)))

            def spread(given: Given) -> Given:
                if given.dtype is not self.dtype:
                    return Given((), dtype=given.dtype, values=(1,))
                return Given((len(values), *[1] * next(ranks)), dtype=self.dtype, values=values)

            yield Case("special values", [mapped(arguments, spread)])
        elif self.op.pointwise or found[0].dtype is not self.dtype:
            return
        elif self.dtype.is_integer:
            yield Case("large values", [_with_first(arguments, values=values)])
        elif math.prod(found[0].shape) > 1:
            yield Case("NaN", [_with_first(arguments, nan_at=1)])

    def _mixed(self, arguments: Arguments) -> Iterator[Case]:
        tested = [given for given in givens(arguments) if given.dtype is self.dtype]
        if len(tested) > 1 and self.op.pointwise:
            other = DataType.int32 if self.dtype.is_float else DataType.float32
            changed = mapped(arguments, lambda g: replace(g, dtype=other) if g is tested[1] else g)
            yield Case(f"with {other}", [changed])
            number = mapped(arguments, lambda given: 1.1 if given is tested[1] else given)
            yield Case("with a fraction", [number])

    def _repeat(self, arguments: Arguments) -> Iterator[Case]:
        numbers = {param.name for param in self.op.inputs}

        def nudged(name: str, value: Any) -> Any:
            if type(value) is float:
                return value * 1.25
            if type(value) is int and name in numbers and value > 0:
                return value + 1
            return mapped(value, lambda given: replace(given, seed=given.seed + 100))

        other = {name: nudged(name, value) for name, value in arguments.items()}
        yield Case("repeated", [arguments, other, *[arguments] * self.thorough])

    def _reference(self, arguments: Arguments) -> Iterator[Case]:
        ctx = self.context(arguments)
        if self.place is not CPU or not ctx:
            return
        if self.dtype.kind >= Kind.FLOAT and self.dtype.real is not DataType.float64:
            yield Case("against float64", [{**arguments, "against": "double"}])
        if leaves(ctx) is not None:
            yield Case("against its decomposition", [{**arguments, "against": "decomposition"}])


def _special_values(dtype: DataType) -> tuple[Any, ...]:
    if dtype.is_float:
        return tuple(v for v in _FLOATS if dtype not in FLOAT8 or abs(v) != math.inf)
    low, high = dtype.limits
    # No zero, which cannot divide, and not the lowest value, which has no negation.
    return (high, *(value for value in (low + 1, *_INTEGERS) if low < value < high))


def _elements(arguments: Arguments) -> int:
    return sum(math.prod(given.shape) for given in givens(arguments))


def _with_first(arguments: Arguments, **changes: Any) -> Arguments:
    found = givens(arguments)
    return mapped(
        arguments, lambda given: replace(given, **changes) if given is found[0] else given
    )


def _resized(arguments: Arguments, dim: int, size: int) -> Arguments:
    """Change one dimension of the first tensor, and every other that had the same size."""
    shapes = [given.shape for given in givens(arguments)] or [arguments.get("shape", ())]
    return _swapped(arguments, shapes[0][dim], size) if shapes[0] else arguments


def _aligned(arguments: Arguments) -> Arguments:
    """Round up every size but the smallest, which are windows and batches."""
    for old in {size for given in givens(arguments) for size in given.shape if size > 3}:
        arguments = _swapped(arguments, old, -(-old // _ALIGNMENT) * _ALIGNMENT)
    return arguments


def _swapped(arguments: Arguments, old: int, size: int) -> Arguments:
    def swapped(sizes: Any) -> Any:
        return (
            tuple(map(swapped, sizes)) if type(sizes) is tuple else size if sizes == old else sizes
        )

    def resized(given: Given) -> Given:
        is_index = given.dtype is DataType.int64 and (given.low, given.high) == (0, old)
        high = max(size, 1) if is_index else given.high
        shape = swapped(given.shape)
        if given.unique and math.prod(shape) > high - given.low:
            shape = tuple(min(n, int(high - given.low)) for n in shape)
        return replace(given, shape=shape, high=high)

    sized = {name: swapped(value) for name, value in arguments.items() if name.endswith("shape")}
    return mapped(arguments, resized) | sized
