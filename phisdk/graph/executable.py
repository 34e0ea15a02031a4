"""A program that can be run: its passes for each set of settings, and its bound launches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from itertools import compress
from types import NoneType
from typing import Any

from phisdk.core.dtype import DataType
from phisdk.core.errors import InvalidArgumentError, PreconditionError
from phisdk.core.meta import TensorMeta
from phisdk.core.place import CPU
from phisdk.core.runtime import HOST
from phisdk.core.tensor import Tensor
from phisdk.dispatch.config import MODE, Mode
from phisdk.dispatch.discovery import get_backend
from phisdk.dispatch.fallback import fall_back
from phisdk.dispatch.plan_cache import registry_epoch
from phisdk.graph.batch_norm import Folds
from phisdk.graph.folding import ANCHOR
from phisdk.graph.passes import Optimized, optimize
from phisdk.graph.program import Program
from phisdk.graph.recording import CAPTURED
from phisdk.graph.regions import claim_launches
from phisdk.graph.replay import Allocator, Replay
from phisdk.graph.scope import Recipe, TransferScope

WATCHERS: ContextVar[tuple[Callable[[Optimized], None], ...]] = ContextVar(
    "phisdk.program_watchers", default=()
)
"""Each is shown every program that runs."""
Verdicts = tuple[bool, ...] | None
"""Which of a program's batch norms may be folded; None for all."""


class OutdatedProgramError(InvalidArgumentError):
    """A variable was replaced with one that only a new recording can use. Nothing has run."""


class Executable:
    """Call it with the program's leading inputs. The others come from the program's scope."""

    def __init__(self, program: Program, *, allocate_result: Allocator = Tensor.allocate) -> None:
        self.program = program
        self._allocate_result = allocate_result
        self._names = list(program.inputs)
        updated = program.updated()
        self._written = [at for at, x in enumerate(program.inputs.values()) if x.buffer in updated]
        anchor = Tensor.placeholder(TensorMeta(HOST.place, DataType.uint8, (0,)), HOST)
        self._scope = program.scope.child({ANCHOR: anchor})
        self._captured = {
            name: self._variable(name) for name in self._names if name.startswith(CAPTURED)
        }
        self._variants = _Variants(program, allocate_result)

    def optimized(self) -> Optimized:
        """The result of the passes under the current settings, if every fold is allowed."""
        return self._current().optimized(MODE.get(), None)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if len(inputs) > len(self._names):
            raise InvalidArgumentError(
                f"the program takes {len(self._names)} inputs, not {len(inputs)}"
            )
        for name, tensor in zip(self._names, inputs, strict=False):
            self._check(name, tensor)
        return self.run(list(inputs))

    def _check(self, name: str, tensor: Any) -> Tensor:
        meta = self.program.inputs[name].meta
        if not isinstance(tensor, Tensor) or tensor.meta is not meta:
            found = getattr(tensor, "meta", type(tensor).__name__)
            raise InvalidArgumentError(
                f"the program was recorded for {name} as {meta}, not {found}"
            )
        if not tensor.is_initialized:
            raise PreconditionError(f"{name} is uninitialised")
        return tensor

    def _variable(self, name: str) -> Tensor:
        tensor = self._scope.stored(self.program.variables.get(name, name))
        meta = self.program.inputs[name].meta
        other = tensor.meta if isinstance(tensor, Tensor) else meta
        if other is not meta and other.view(other.shape) is meta.view(meta.shape):
            raise OutdatedProgramError(
                f"the program was recorded for {name} with strides {meta.strides}, "
                f"not {other.strides}"
            )
        return self._check(name, tensor)

    def _current(self) -> _Variants:
        if self._variants.epoch != registry_epoch():
            self._variants = _Variants(self.program, self._allocate_result)
        return self._variants

    def run(self, given: list[Any]) -> Sequence[Tensor]:
        """A call whose inputs are known to fit. It empties `given`, to free them early."""
        for lookup in self.program.lookups:
            if not lookup.holds():
                raise OutdatedProgramError(
                    f"the program was recorded for another value of {lookup.name!r}"
                )
        given += [
            self._captured[name] if name in self._captured else self._variable(name)
            for name in self._names[len(given) :]
        ]
        mode, variants, verdicts = MODE.get(), self._current(), None
        if variants.folds:
            verdicts = tuple(self._kept({"@folds": variants.folds.check}, given)[0].tolist())
        optimized, replay = variants.bound.get((mode, verdicts)) or variants.bind(mode, verdicts)
        for watch in WATCHERS.get():
            watch(optimized)
        if self._written and _overlap(given, self._written):
            # The passes took the inputs to be apart.
            replay = Replay(variants.program, mode, eagerly=True)
        else:
            for name, place, reason in optimized.fallbacks:
                fall_back(name, place, reason, NoneType)
            if optimized.recipes:
                given += self._kept(optimized.recipes, given)
        for generator, count in self.program.draws:
            given += generator.take(count)
        return replay(given)

    def _kept(self, recipes: Mapping[str, Recipe], given: list[Tensor]) -> list[Tensor]:
        variables = self._scope.child(zip(self._names, given, strict=True))
        return list(map(TransferScope(variables, recipes).stored, recipes))


class _Variants:
    """What the passes make of a program in one registry epoch, for each mode and set of folds."""

    def __init__(self, program: Program, allocate_result: Allocator) -> None:
        # A backend that loads its kernels on first use must do so before the epoch is read.
        for place in {node.ctx.place for node in program.nodes} | {CPU}:
            get_backend(place).kernels(None)
        self.epoch = registry_epoch()
        self.program = program.up_to_date()
        self.folds = Folds.of(self.program, MODE.get())
        self.bound: dict[tuple[Mode, Verdicts], tuple[Optimized, Replay]] = {}
        self._optimized: dict[tuple[Mode, Verdicts], Optimized] = {}
        self._allocate_result = allocate_result

    def optimized(self, mode: Mode, verdicts: Verdicts) -> Optimized:
        mode = mode.changed(observed=False)
        if (mode, verdicts) not in self._optimized:
            results = self.folds.results if self.folds else []
            foldable = set(results if verdicts is None else compress(results, verdicts))
            self._optimized[mode, verdicts] = optimize(self.program, mode, foldable)
        return self._optimized[mode, verdicts]

    def bind(self, mode: Mode, verdicts: Verdicts) -> tuple[Optimized, Replay]:
        optimized = self.optimized(mode, verdicts)
        launches = claim_launches(optimized.program, mode)
        replay = Replay(launches, mode, allocate_result=self._allocate_result)
        self.bound[mode, verdicts] = optimized, replay
        return optimized, replay


def _overlap(tensors: list[Tensor], written: list[int]) -> bool:
    """Whether a tensor that is written to shares any bytes with another."""
    targets = {id(HOST if tensors[at].place is CPU else tensors[at].storage) for at in written}
    spans: defaultdict[int, list[tuple[int, int, bool]]] = defaultdict(list)
    is_written = set(written).__contains__
    for at, x in enumerate(tensors):
        # On the host, two storages may be over one array, so addresses tell tensors apart.
        on_host = x.meta.place is CPU
        if (memory := id(HOST if on_host else x._storage)) in targets:
            start = x.array.ctypes.data if on_host else x.byte_offset
            end = start + x.meta.span * x.meta.dtype.itemsize
            spans[memory].append((start, end, is_written(at)))
    return any(_collide(known) for known in spans.values() if len(known) > 1)


def _collide(spans: list[tuple[int, int, bool]]) -> bool:
    """Each span is a start, an end and whether it is written to."""
    end_of_any = end_of_written = 0
    for start, end, is_written in sorted(spans):
        if start < min(end, end_of_any if is_written else end_of_written):
            return True
        end_of_any = max(end_of_any, end)
        end_of_written = max(end_of_written, end if is_written else 0)
    return False
