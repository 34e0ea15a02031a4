"""Check a backend against the CPU reference: its runtime, and every op in every dtype.

With --torch, run PyTorch's own databases of ops, modules and optimizers on it instead.
"""

from __future__ import annotations

import argparse
import json
import os
from collections import defaultdict
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from phisdk.core.errors import InvalidArgumentError, UnavailableError
from phisdk.core.place import Place
from phisdk.testing import Report, Result, conform
from phisdk.testing.cases import CHECKS
from phisdk.testing.runner import TIMEOUT
from phisdk.testing.torch_db import suites

_MEANINGS = {
    "native": "ran a kernel of the backend",
    "decomposed": "ran as other ops, all on the device",
    "fallback": "ran on the CPU",
    "passed": "runtime checks",
    "expected": "failed, as the backend declares",
    "wrong": "gave a wrong result or raised",
    "crashed": "ended the process or hung",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("backend", help="a backend or one of its devices, such as sim or sim:1")
    for name, text in {
        "ops": "only these ops; wildcards are allowed",
        "dtypes": "only these dtypes",
        "checks": f"only these of: {', '.join(CHECKS)}; or all",
    }.items():
        parser.add_argument(f"--{name}", nargs="+", action="extend", default=[], help=text)
    parser.add_argument(
        "--torch",
        nargs="*",
        metavar="SUITE",
        help="run PyTorch's op_db, module_db and optim_db: one suite of each, these, or all",
    )
    parser.add_argument(
        "--samples", type=int, default=0, help="with --torch, at most this many for each entry"
    )
    parser.add_argument(
        "--exceptions", type=Path, metavar="FILE", help="with --torch, what is expected to fail"
    )
    parser.add_argument("--junit", type=Path, metavar="FILE", help="also write JUnit XML")
    parser.add_argument(
        "--timeout", type=float, default=TIMEOUT, help="seconds after which a case counts as hung"
    )
    parser.add_argument(
        "--jobs", type=int, help="processes to use; default: one, or every core if kernels compile"
    )
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="show every failure, and each op's route"
    )


def run(args: argparse.Namespace) -> int:
    if args.junit and (args.junit.is_dir() or not args.junit.parent.is_dir()):
        raise InvalidArgumentError(f"--junit: {args.junit} is not a file in an existing folder")
    log = Console(stderr=True, markup=False, highlight=False)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=log, transient=True, disable=not log.is_terminal) as bar:
        task = bar.add_task("opening the device", total=None)

        def advance(result: Result, total: int) -> None:
            bar.update(task, description=f"{result.name:<40}", total=total, advance=1)
            if not result.ok:
                log.print(f"{result.status}: {result.name}", style="red")

        report = (_run_kit if args.torch is None else _run_databases)(args, advance)
    if args.json:
        print(json.dumps(report.as_json(), indent=2))
    else:
        _show(report, args.verbose)
    if args.junit:
        args.junit.write_text(report.as_junit(), encoding="utf-8")
    return 0 if report.ok else 1


def _run_kit(args: argparse.Namespace, progress: Callable[[Result, int], None]) -> Report:
    if args.samples or args.exceptions:
        raise InvalidArgumentError("--samples and --exceptions need --torch")
    chosen = {name: getattr(args, name) for name in ("ops", "dtypes", "checks", "timeout", "jobs")}
    return conform(args.backend, progress=progress, **chosen)


def _run_databases(args: argparse.Namespace, progress: Callable[[Result, int], None]) -> Report:
    if args.dtypes or args.checks:
        raise InvalidArgumentError("with --torch, name suites in place of --dtypes and --checks")
    if args.jobs is not None:
        raise InvalidArgumentError("--jobs does not apply to --torch")
    if args.samples < 0 or not 0 < args.timeout < 1e6:
        raise InvalidArgumentError("--samples and --timeout must be positive numbers")
    place, names = str(Place(args.backend)), suites.suite_names(args.torch)
    own = [args.exceptions] if args.exceptions else []
    differences = suites.read_differences(suites.KNOWN_DIFFERENCES, *own)
    if not (find_spec("torch") and find_spec("expecttest")):
        raise UnavailableError("--torch needs `pip install torch expecttest`")
    os.environ.pop("PHISDK_PLACE", None)  # A device must open after the fork, not with torch.
    from phisdk.testing.torch_db import runner

    options = runner.Options(place, suites.words(args.ops), args.samples, args.timeout, differences)
    return runner.run(names, options, progress)


def _show(report: Report, verbose: bool) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    by_op: defaultdict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in report.results:
        group = result.name.partition("/")[0]
        by_op[result.name if group == "runtime" else group, result.status].append(result)
    for (op, status), results in by_op.items():
        members = ", ".join(result.name.partition("/")[2] for result in results)
        if not results[0].ok:
            console.rule(f"{op}: {status}" + ("" if "/" in op else f" in {members}"), style="red")
            failures = [(r.name, failure) for r in results for failure in r.failures]
            for name, failure in failures if verbose else failures[:1]:
                console.print(f"{name}, {failure}")
        elif verbose or status == "expected":
            console.print(f"{op} ({members}): {status}. {results[0].note}".rstrip(". "))
    if report.needless_expectations:
        console.print(f"Expected to fail, but passed: {', '.join(report.needless_expectations)}")
    if untested := report.untested_kernels:
        console.print(f"Untested, since no case suits them: {', '.join(untested)}", style="yellow")
    table = Table("result", "count", "meaning", box=None)
    for status, count in report.counts.items():
        table.add_row(status, str(count), _MEANINGS[status])
    console.print(table, soft_wrap=False)
    verdict = "conforms" if report.ok else "does not conform"
    cases = sum(result.cases for result in report.results)
    console.print(
        f"{report.place} {verdict}: {cases:,} cases in {report.seconds:.0f} s",
        style="bold green" if report.ok else "bold red",
    )
