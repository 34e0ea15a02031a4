"""Run a Hugging Face model on a device, and check it against PyTorch on the CPU.

Exits with 1 if the outputs differ by more than the tolerance, or if the numerics check finds an
op that differs. A model's own code is never run.
"""

from __future__ import annotations

import argparse
import json
import math
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

import phisdk
from phisdk.cli.models import bring_up
from phisdk.cli.models.inputs import read_argument, read_text, require_packages
from phisdk.core.errors import FallbackWarning, InvalidArgumentError

if TYPE_CHECKING:
    from phisdk.cli.models.task import Output, Task

WARM_RUNS, WARM_SECONDS = 10, 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the hub, or a folder")
    parser.add_argument("--place", default="sim", help="default: sim")
    parser.add_argument("--compile", action="store_true", help="run through torch.compile")
    parser.add_argument("--tokens", type=int, default=12, help="tokens to generate; default: 12")
    parser.add_argument(
        "--tolerance",
        type=float,
        default=1e-4,
        help="as a share of the largest output, or of 1 if that is more; default: 1e-4",
    )
    inputs = parser.add_argument_group("input, each with a default")
    text = inputs.add_mutually_exclusive_group()
    text.add_argument("--text")
    text.add_argument("--text-file", type=Path, metavar="FILE", help="in UTF-8")
    inputs.add_argument("--image", type=Path, metavar="FILE")
    inputs.add_argument("--audio", type=Path, metavar="FILE")
    bring_up.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    place = phisdk.Place(args.place)
    phisdk.get_device(place)
    if args.tokens < 1:
        raise InvalidArgumentError(f"--tokens must be at least 1, not {args.tokens}")
    if not 0 <= args.tolerance < math.inf:
        raise InvalidArgumentError(f"--tolerance must be 0 or more, not {args.tolerance}")
    for path in (args.trace, args.html, args.reproducer):
        bring_up.check_destination(path)
    args.compile = bool(args.compile or args.explain or args.html)
    progress = Console(stderr=True, highlight=False, markup=False, quiet=args.json)

    def timed(doing: str, work: Callable[[], Any]) -> tuple[Any, float, str]:
        with progress.status(Text(doing)):
            start = time.perf_counter()
            result = work()
        seconds = time.perf_counter() - start
        return result, seconds, f"{doing}: {seconds:.2f} s"

    def stage(doing: str, work: Callable[[], Any]) -> tuple[Any, float]:
        result, seconds, line = timed(doing, work)
        progress.print(line, style="dim")
        return result, seconds

    # Either of these may refuse the input, and that must be the only line.
    task, _, loaded = timed(f"Loading {args.model.strip()}", lambda: _load(args))
    expected, cpu_seconds, ran = timed("Running on PyTorch's CPU", task.reference)
    progress.print(loaded, ran, sep="\n", style="dim")
    cpu_warm_seconds, _ = stage("Timing PyTorch, warm", lambda: _best_time(task))
    stage(f"Moving to {place}", lambda: _move(task, place, args.compile))
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        with phisdk.trace() as trace:
            output, seconds = stage(f"Running on {place}", task)
        warm_seconds, _ = stage(f"Timing {place}, warm", lambda: _best_time(task))
        findings, sections = bring_up.investigate(args, lambda doing: stage(doing, task))
    report = {
        "model": task.name,
        "place": str(place),
        "compiled": args.compile,
        "answer": task.answer(output),
        **_compare(output, expected, args.tolerance),
        "launches": trace.launches_by_place[place],
        "kernels": dict(trace.kernels.most_common()),
        "fallbacks": dict(trace.fallbacks),
        "fallback_reasons": trace.reasons,
        "bytes_moved": trace.bytes_moved,
        "seconds": seconds,
        "cpu_seconds": cpu_seconds,
        "warm_seconds": warm_seconds,
        "cpu_warm_seconds": cpu_warm_seconds,
        **findings,
    }
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        console = Console(highlight=False)
        console.print(_table(report))
        for section in sections:
            console.print("", section)
    numerics_agree = "numerics" not in findings or findings["numerics"]["ok"]
    return 0 if report["matches"] and numerics_agree else 1


def _load(args: argparse.Namespace) -> Task:
    require_packages("torch", "transformers")
    text = read_text(args.text_file) if args.text_file else args.text and read_argument(args.text)
    import transformers

    from phisdk.cli.models.task import Task

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    given = {"text": text, "image": args.image, "audio": args.audio}
    return Task(args.model.strip(), given, args.tokens)


def _move(task: Task, place: phisdk.Place, compiled: bool) -> None:
    import torch

    import phisdk.torch

    task.to(phisdk.torch.device(place))
    if compiled:
        task.model.forward = torch.compile(task.model.forward, backend="phisdk")


def _best_time(task: Task) -> float:
    times: list[float] = []
    while len(times) < WARM_RUNS and sum(times) < WARM_SECONDS:
        start = time.perf_counter()
        task()
        times.append(time.perf_counter() - start)
    return min(times)


def _compare(output: Output, expected: Output, tolerance: float) -> dict[str, Any]:
    steps = min(len(output.values), len(expected.values))
    got, want = output.values[:steps], expected.values[:steps]
    same = (got == want) | (got.isnan() & want.isnan())
    difference = (got - want).abs().masked_fill(same, 0).max().item()
    limit = tolerance * max(1.0, want.nan_to_num(0, 0, 0).abs().max().item())
    same_tokens = None if output.tokens is None else output.tokens == expected.tokens
    return {
        # JSON has no NaN or infinity.
        "difference": difference if difference < float("inf") else None,
        "tolerance": limit,
        "same_tokens": same_tokens,
        "matches": difference <= limit and same_tokens is not False,
    }


def _table(report: dict[str, Any]) -> Table:
    verdict = "within" if report["matches"] else "NOT within"
    difference = "not finite" if report["difference"] is None else f"{report['difference']:.1e}"
    tokens = {None: "", True: "; the same tokens", False: "; other tokens"}[report["same_tokens"]]
    fallbacks = [
        f"{name} x{count}: {report['fallback_reasons'][name]}"
        for name, count in report["fallbacks"].items()
    ]
    kernels = [f"{name} x{count}" for name, count in report["kernels"].items()]
    warm, cpu_warm = 1e3 * report["warm_seconds"], 1e3 * report["cpu_warm_seconds"]
    rows = {
        "answer": report["answer"],
        "difference": f"{difference} from PyTorch, {verdict} {report['tolerance']:.1e}{tokens}",
        "on the device": f"{report['launches']:,} kernels on {report['place']}",
        "Triton kernels": ", ".join(text for text in kernels if text.startswith("triton_")),
        "fallen back": "\n".join([f"{sum(report['fallbacks'].values()):,} ops", *fallbacks]),
        "bytes moved": f"{report['bytes_moved']:,} after loading, any first packing included",
        "first run": f"{report['seconds']:.2f} s; PyTorch took {report['cpu_seconds']:.2f} s",
        "warm run": f"{warm:,.1f} ms; PyTorch took {cpu_warm:,.1f} ms",
    }
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    for name, value in rows.items():
        if value or name != "Triton kernels":
            table.add_row(name, Text(value))
    return table
