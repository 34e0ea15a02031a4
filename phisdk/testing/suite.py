"""Which checks a backend gets, and running one of them in this process."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial

from phisdk.core.dtype import DataType
from phisdk.core.errors import LimitError, PhiError, PluginError
from phisdk.core.place import Place
from phisdk.dispatch.backend import Backend
from phisdk.dispatch.discovery import get_backend, get_runtime
from phisdk.dispatch.op import OPS, Op, find_op
from phisdk.testing import runtime_checks
from phisdk.testing.calls import Arguments, Route, check
from phisdk.testing.cases import Case
from phisdk.testing.programs import has_compiler
from phisdk.testing.results import ROUTES, Failure, Mismatch, Result
from phisdk.testing.variants import Variants
from phisdk.tools.closeness import Tolerance, declared

MOST_FAILURES = 3
"""After this many failures of one op in one dtype, its other cases would add little."""
_THOROUGH_FIRST = tuple(map(DataType, ("float32", "float16", "bfloat16", "int32", "int64")))

Announce = Callable[[str, str], None]
"""Told each case's label and script before it runs, since it may end the process."""


class Suite:
    def __init__(self, place: Place, checks: Collection[str]) -> None:
        self.place, self.checks, self.backend = place, checks, get_backend(place)
        self.stored = self.backend.stores(get_runtime(place))
        self._latest: dict[Op, dict[DataType, Variants]] = {}
        _validate_declarations(self.backend)

    def names(self, ops: Collection[str], dtypes: Collection[str]) -> list[str]:
        """Runtime checks, then each op in each dtype that both it and the device take."""
        chosen = set(self.checks) - (set() if has_compiler(self.place) else {"programs"})
        groups = [group for name, group in runtime_checks.CHECKS.items() if name in chosen]
        names = [f"runtime/{function.__name__}" for group in groups for function in group]
        if set(self.checks) <= set(runtime_checks.CHECKS):
            return names
        return ([] if ops or dtypes else names) + [
            f"{op}/{dtype}"
            for op in OPS.values()
            for dtype in self.stored
            if (not ops or op.name in ops) and (not dtypes or dtype.name in dtypes)
            if any(Variants(self.place, op, dtype).accepted_samples())
        ]

    def run(self, name: str, announce: Announce) -> Result:
        result, start = Result(name, "passed"), time.perf_counter()
        group, member = name.split("/")
        routes: Counter[str] = Counter()
        excuses = []
        for label, script, work in self._steps(group, member, routes, result.reached):
            announce(label, script)
            result.cases += 1
            try:
                route = work()
            except PhiError as error:
                result.failures.append(Failure(label, str(error), script))
                blamed = [group, *getattr(error, "kernels", ())]
                excuses.append(next(filter(None, (self.excuse(op, member) for op in blamed)), ""))
                if len(result.failures) == MOST_FAILURES:
                    break
            else:
                if route and route.name:
                    routes[route.name] += 1
                    result.note = result.note or route.reason
        result.routes, result.seconds = dict(routes), time.perf_counter() - start
        if result.failures:
            result.status, result.note = ("expected", excuses[0]) if all(excuses) else ("wrong", "")
        elif group != "runtime":
            result.status = next((route for route in ROUTES if routes[route]), "native")
        return result

    def excuse(self, group: str, member: str) -> str:
        """The backend's reason to expect this to fail; empty if it gave none."""
        return declared(self.backend.expected_failures, group, member) or ""

    def _steps(
        self, group: str, member: str, routes: Counter[str], reached: dict[str, bool]
    ) -> Iterator[tuple[str, str, Callable[[], Route | None]]]:
        if group == "runtime":
            function = runtime_checks.BY_NAME[member]
            script = (
                f"from {function.__module__} import {member}\n\n{member}({str(self.place)!r})\n"
            )
            yield (
                (function.__doc__ or member).rstrip("."),
                script,
                partial(function, str(self.place)),
            )
            return
        op, dtype = OPS[group], DataType(member)
        for kernel in self.backend.kernels(op):
            if kernel.supports and not kernel.generated and dtype in kernel.dtypes:
                reached[kernel.name] = False
        for case in self._cases(op, dtype, routes):
            ran = not all(reached.values()) and self._variants(op)[dtype].kernel_for(case.calls[0])
            if ran and ran.name in reached:
                reached[ran.name] = True
            yield case.label, case.script(self.place, op), partial(self._run_case, op, case)

    def _cases(self, op: Op, dtype: DataType, routes: Counter[str]) -> Iterator[Case]:
        variants, compiler = self._variants(op)[dtype], self.backend.region_compiler
        samples = [Case(label, [arguments]) for label, arguments in variants.samples.items()]
        claimed = compiler and compiler.ops
        compiles = "compiled" in self.checks and has_compiler(self.place)
        # A compiler of any op runs the kernels that the eager cases try, so a few cases will do.
        by_name = compiles and op in (claimed or ())
        if "samples" in self.checks:
            yield from samples
        if by_name or (compiles and not claimed and variants.thorough):
            yield from map(_compiled, samples)
        if set(routes) == {"fallback"}:
            return  # The other cases would compare the reference with itself.
        checks = {"hazards"} & {*self.checks} if variants.promotes else self.checks
        for case in variants.cases(checks):
            yield from [case, _compiled(case)] if by_name else [case]

    def _variants(self, op: Op) -> dict[DataType, Variants]:
        """Each of the op's kernels, and its decomposition, is tried thoroughly in one dtype."""
        if op not in self._latest:
            dtypes = [
                d for d in dict.fromkeys([*_THOROUGH_FIRST, *self.stored]) if d in self.stored
            ]
            self._latest = {op: {dtype: Variants(self.place, op, dtype) for dtype in dtypes}}
            tried: set[object] = set()
            for variants in self._latest[op].values():
                ways = {choice.kernel or choice.route for choice in variants.choices.values()}
                variants.thorough = not ways <= tried and not variants.promotes
                tried |= ways if variants.thorough else set()
        return self._latest[op]

    def _run_case(self, op: Op, case: Case) -> Route | None:
        try:
            return [check(self.place, op, **arguments) for arguments in case.calls][0]  # noqa: RUF015
        except Mismatch as error:
            if case.may_refuse and isinstance(error.__cause__, LimitError):
                return None
            raise


def _compiled(case: Case) -> Case:
    calls: list[Arguments] = [{**arguments, "compiled": True} for arguments in case.calls]
    return Case(f"{case.label}, compiled", calls, case.may_refuse)


def _validate_declarations(backend: Backend) -> None:
    """A misspelt key would otherwise excuse nothing, silently."""
    for table in ("tolerances", "expected_failures"):
        for key, value in getattr(backend, table).items():
            try:
                _validate_key("".join(str(key).lower().split()))
                if table == "tolerances":
                    Tolerance.of(value)
                elif not (isinstance(value, str) and value.strip()):
                    raise PluginError(f"expected a reason, not {value!r}")
            except PhiError as error:
                raise PluginError(f"{table}[{key!r}] of {backend.name}: {error}") from None


def _validate_key(key: str) -> None:
    group, slash, member = key.partition("/")
    if group == "runtime":
        if member not in runtime_checks.BY_NAME:
            raise PluginError(f"the runtime checks are {', '.join(runtime_checks.BY_NAME)}")
    elif key not in DataType.__members__:
        find_op(group)
        if slash and member not in DataType.__members__:
            raise PluginError(f"the dtypes are {', '.join(DataType.__members__)}")
