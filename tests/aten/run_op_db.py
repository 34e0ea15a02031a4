"""Run PyTorch's op, module and optimizer databases on a place, and compare with the CPU.

It needs a process of its own, since importing the database freezes `torch.backends`.
The exit status is 0 if no entry crashes, every entry that is not right is listed in
op_db_exceptions.toml, and float32 meets its targets.
"""

import argparse
import fnmatch
import importlib
import multiprocessing
import sys
import tomllib
import traceback
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db

sys.path.insert(0, str(Path(__file__).parents[1]))

import phisdk
import phisdk.torch
from phisdk.dispatch.op import OPS
from support import op_db_checks as checks
from support.op_db_suites import MAIN_SUITE, SUITES, core_overloads

RIGHT_SHARE, NATIVE_SHARE = 0.99, 0.75
FAULTS = ["crash", "wrong", "raises", "wider", "strides", "core falls back"]
WORST_FIRST = [*FAULTS, "fallback", "native", "incomparable"]
CORE = {str(op.overloadpacket) for op in core_overloads()}
DATABASES = {
    "bad-arguments": "op_db_bad_arguments",
    "module-": "module_db_checks",
    "optimizers": "optim_db_checks",
}
SECONDS_AN_ENTRY = 900
EXCEPTIONS = tomllib.loads(Path(__file__).with_name("op_db_exceptions.toml").read_text())


class Verdict(NamedTuple):
    kind: str
    detail: str = ""


def is_core(name):
    """Our own ops count too, since Core ATen is lowered to them."""
    return name in CORE or name in OPS


def database_of(suite):
    """The module that has a suite's entries, samples and check, and the suite's mode in it."""
    mode = suite.split(":")[1]
    prefix = next((prefix for prefix in DATABASES if mode.startswith(prefix)), None)
    name = DATABASES.get(prefix, "op_db_checks")
    return importlib.import_module(f"support.{name}"), mode.removeprefix(prefix or "")


def judge_sample(entry, sample, suite, device):
    database, mode = database_of(suite)
    try:
        with phisdk.config(fallback="allow"), phisdk.trace() as trace:
            database.check(entry, sample, mode, device)
    except checks.Incomparable as reason:
        return Verdict("incomparable", str(reason))
    except checks.Mismatch as mismatch:
        return Verdict(mismatch.kind, f"{mismatch} for {sample.summary()}")
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(frame.filename).name}:{frame.lineno}"
        return Verdict("raises", f"{error!r} at {where} for {sample.summary()}")
    reasons = {name: f"{name} ({reason})" for name, reason in trace.reasons.items()}
    # A device that stores no complex numbers cannot compute on them, whatever the op.
    core = [text for name, text in reasons.items() if is_core(name) and "complex" not in text]
    if core and suite == MAIN_SUITE:
        return Verdict("core falls back", f"{', '.join(core)} for {sample.summary()}")
    return Verdict("fallback", ", ".join(reasons.values())) if reasons else Verdict("native")


def judge(entry, suite, options):
    """The verdict on an entry is that on its worst sample."""
    (database, mode), dtype = database_of(suite), getattr(torch, suite.split(":")[0])
    device = phisdk.torch.device(options.place)
    samples = database.samples_of(entry, dtype, mode, options.samples)
    verdicts = [judge_sample(entry, sample, suite, device) for sample in samples]
    return min(verdicts or [Verdict("incomparable")], key=lambda v: WORST_FIRST.index(v.kind))


def work(entries, suite, options, pipe):
    for entry in entries:
        pipe.send(judge(entry, suite, options))


def verdicts_of(entries, suite, options):
    """A child does the work, and another takes over after a crash."""
    context, done = multiprocessing.get_context("fork"), 0
    while done < len(entries):
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=work, args=(entries[done:], suite, options, writer))
        child.start()
        writer.close()
        for entry in entries[done:]:
            done += 1
            try:
                if not reader.poll(SECONDS_AN_ENTRY):
                    raise EOFError
                yield entry, reader.recv()
            except EOFError:
                child.kill()
                child.join()
                yield entry, Verdict("crash", f"exit status {child.exitcode}")
                break
        child.join()


def matches(name, patterns):
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split())


def excuse(name, suite, kind):
    for listed in EXCEPTIONS["exception"]:
        applies = matches(suite, listed["suites"]) and matches(name, listed["entries"])
        if applies and kind == listed["verdict"]:
            return listed["reason"]
    return None


def run_suite(suite, options):
    wanted = " ".join(options.only) or "*"
    offered = getattr(database_of(suite)[0], "ENTRIES", op_db)
    entries = [entry for entry in offered if matches(entry.full_name, wanted)]
    counts, holds = Counter(), True
    for entry, (kind, detail) in verdicts_of(entries, suite, options):
        counts[kind] += 1
        if kind in FAULTS:
            reason = excuse(entry.full_name, suite, kind)
            holds &= reason is not None
            shown = (
                f"listed: {reason}" if reason else f"NOT LISTED: {' '.join(detail.split())[:600]}"
            )
            print(f"{suite} {entry.full_name} {kind}, {shown}", flush=True)
        elif kind == "fallback" and options.fallbacks:
            print(f"{suite} {entry.full_name} falls back: {detail}", flush=True)
    comparable = counts.total() - counts["incomparable"] or 1
    right = comparable - counts["crash"] - counts["wrong"] - counts["raises"]
    native = counts["native"]
    tally = ", ".join(f"{counts[kind]} {kind}" for kind in reversed(WORST_FIRST))
    shares = f"{right / comparable:.1%} right, {native / comparable:.1%} with no fallback"
    print(f"== {suite}: {shares} ({tally})")
    if suite == MAIN_SUITE and not options.only:
        holds &= right >= RIGHT_SHARE * comparable and native >= NATIVE_SHARE * comparable
    sys.stdout.flush()
    return holds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"DTYPE:MODE, such as {SUITES}")
    parser.add_argument("--place", default="sim")
    parser.add_argument("--only", nargs="+", default=[], help="patterns for the entries' names")
    parser.add_argument("--samples", type=int, default=0, help="at most this many for each entry")
    parser.add_argument("--fallbacks", action="store_true", help="also list what falls back")
    options = parser.parse_args()
    torch.set_num_threads(1)
    outcomes = [run_suite(suite, options) for suite in options.suites]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
