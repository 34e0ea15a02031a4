"""Judging each entry of a database, in a child process that is replaced when it dies."""

from __future__ import annotations

import importlib
import multiprocessing
import shlex
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

import phisdk.torch
from phisdk.core.errors import InvalidArgumentError, PhiError
from phisdk.dispatch.config import config
from phisdk.dispatch.trace import trace
from phisdk.testing.results import Failure, Report, Result
from phisdk.testing.torch_db import operators
from phisdk.testing.torch_db.suites import Difference, excuse, matches

FAULTS = ["crash", "wrong", "raises", "wider", "strides"]
_WORST_FIRST = [*FAULTS, "fallback", "native", "incomparable"]
_DATABASES = {"bad-arguments": "bad_arguments", "module-": "modules", "optimizers": "optimizers"}
"""By how a suite's mode starts. Every other mode is in `operators`."""


class Verdict(NamedTuple):
    kind: str
    detail: str = ""


@dataclass(frozen=True)
class Options:
    place: str
    patterns: Sequence[str]
    """Of the entries' names; none means all."""
    samples: int
    """The most for each entry; 0 means all."""
    timeout: float
    """Seconds for each sample."""
    differences: Sequence[Difference]


def _database(suite: str) -> tuple[Any, str]:
    """The module that has a suite's entries, samples and check, and the suite's mode in it."""
    mode = suite.partition(":")[2]
    prefix = next((prefix for prefix in _DATABASES if mode.startswith(prefix)), "")
    name = _DATABASES.get(prefix, "operators")
    return importlib.import_module(f"{__package__}.{name}"), mode.removeprefix(prefix)


def _judge(entry: Any, sample: Any, suite: str, device: torch.device) -> Verdict:
    database, mode = _database(suite)
    try:
        with config(fallback="allow"), trace() as traced:
            database.check(entry, sample, mode, device)
    except operators.Incomparable as reason:
        return Verdict("incomparable", str(reason))
    except operators.Mismatch as mismatch:
        return Verdict(mismatch.kind, f"{mismatch} for {sample.summary()}")
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(frame.filename).name}:{frame.lineno}"
        return Verdict("raises", f"{error!r} at {where} for {sample.summary()}")
    reasons = "\n".join(f"{name}: {reason}" for name, reason in traced.reasons.items())
    return Verdict("fallback", reasons) if reasons else Verdict("native")


def _work(entries: Sequence[Any], suite: str, options: Options, pipe: Any) -> None:
    """Sends a verdict for each sample, and None after each entry."""
    warnings.simplefilter("ignore")  # Making the samples warns too.
    try:
        device = phisdk.torch.device(options.place)
    except PhiError as error:
        pipe.send(error)
        return
    (database, mode), dtype = _database(suite), getattr(torch, suite.partition(":")[0])
    for entry in entries:
        for sample in database.samples_of(entry, dtype, mode, options.samples):
            pipe.send(_judge(entry, sample, suite, device))
        pipe.send(None)


def _receive(pipe: Any, child: Any, timeout: float) -> list[Verdict]:
    """One entry's verdicts. A crash is the last."""
    verdicts: list[Verdict] = []
    while pipe.poll(timeout):
        try:
            message = pipe.recv()
        except EOFError:
            child.join()
            return [*verdicts, Verdict("crash", f"the process ended with status {child.exitcode}")]
        if isinstance(message, PhiError):
            raise message
        if message is None:
            return verdicts
        verdicts.append(message)
    return [*verdicts, Verdict("crash", f"a sample took over {timeout:g} s")]


def _verdicts(entries: Sequence[Any], suite: str, options: Options) -> Iterator[list[Verdict]]:
    """Forked, since importing the databases anew would take seconds after every crash."""
    context, done = multiprocessing.get_context("fork"), 0
    while done < len(entries):
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(entries[done:], suite, options, writer))
        child.start()
        writer.close()
        try:
            while done < len(entries):
                verdicts = _receive(reader, child, options.timeout)
                done += 1
                yield verdicts
                if verdicts and verdicts[-1].kind == "crash":
                    break
        finally:
            child.kill()
            child.join()
            reader.close()


def _result(entry: str, suite: str, verdicts: list[Verdict], options: Options) -> Result | None:
    """An entry is as good as its worst sample. None if the CPU could run no sample."""
    compared = [verdict for verdict in verdicts if verdict.kind != "incomparable"]
    if not compared:
        return None
    worst = min(compared, key=lambda verdict: _WORST_FIRST.index(verdict.kind))
    result = Result(f"{entry}/{suite}", worst.kind, len(compared))
    if worst.kind not in FAULTS:
        reasons = (line for verdict in compared for line in verdict.detail.splitlines())
        result.note = "; ".join(dict.fromkeys(reasons))
        return result
    result.note = excuse(options.differences, entry, suite, worst.kind)
    failing = "crashed" if worst.kind == "crash" else "wrong"
    result.status = "expected" if result.note else failing
    command = shlex.join(["phisdk", "conform", options.place, "--torch", suite, "--ops", entry])
    result.failures = [Failure(worst.kind, " ".join(worst.detail.split())[:600], command)]
    return result


def run(suites: Sequence[str], options: Options, progress: Callable[[Result, int], None]) -> Report:
    start, results = time.perf_counter(), []
    wanted = " ".join(options.patterns).lower() or "*"
    chosen = {
        suite: [x for x in _database(suite)[0].ENTRIES if matches(x.full_name.lower(), wanted)]
        for suite in suites
    }
    names = [entry.full_name.lower() for entries in chosen.values() for entry in entries]
    for pattern in wanted.split():
        if not any(matches(name, pattern) for name in names):
            raise InvalidArgumentError(f"no entry of {', '.join(suites)} is named {pattern!r}")
    torch.set_num_threads(1)  # A pool of threads would not survive the fork.
    for suite, entries in chosen.items():
        for entry, verdicts in zip(entries, _verdicts(entries, suite, options), strict=True):
            if result := _result(entry.full_name, suite, verdicts, options):
                results.append(result)
                progress(result, len(names))
    if not results:
        raise InvalidArgumentError("none of the chosen entries has a sample in these suites")
    return Report(options.place, results, time.perf_counter() - start)
