"""Check, then time, the Triton kernels and whole models beside their peers. Needs no network.

Contenders run in separate processes with empty compile caches. A batch of them compiles together,
and is then timed one at a time while the others wait.
"""

import argparse
import contextlib
import math
import multiprocessing
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import kernel_cases
import model_cases
import numpy as np
import report
import torch
import triton
from report import Row
from trial import REFERENCE, Entry, work

# Random networks amplify rounding, so a contender may also err this much more than eager does.
TOLERANCE, TIMES_EAGER = 0.02, 3
TIMING_SECONDS = 30  # of the limit, kept for timing what has been checked by then


class Worker:
    def __init__(self, job: list[Entry], on_gpu: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._caches = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._process = context.Process(target=work, args=(theirs, job, on_gpu, self._caches.name))
        self._process.start()
        self._end = "failed: its process died"
        theirs.close()

    def answer(self, deadline: float, time_entry: int | None = None) -> Row:
        """A worker that is late is stopped, so that it disturbs no other's timing."""
        with contextlib.suppress(EOFError, OSError):
            if time_entry is not None:
                self._pipe.send(time_entry)
            if self._pipe.poll(max(deadline - time.monotonic(), 0)):
                return self._pipe.recv()
            self._end = "out of time"
            self.close()
        return {"status": self._end}

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()
        self._caches.cleanup()


class Run:
    def __init__(self, entries: list[Entry], on_gpu: bool, minutes: float) -> None:
        self.on_gpu = on_gpu
        self.deadline = time.monotonic() + 60 * minutes
        self.rows: dict[tuple[str, str], Row] = {
            (case, contender): {
                "part": part,
                "case": case,
                "contender": contender,
                "status": "out of time",
            }
            for part, case, contender, _ in entries
        }

    def _check(self, row: Row) -> None:
        reference = self.rows[row["case"], REFERENCE]
        if row is reference or "sample" not in reference:
            row["status"] = "ok" if row is reference else "unchecked: no reference"
            return
        ours, expected = row.pop("sample"), reference["sample"]
        error = math.inf
        if ours.shape == expected.shape:
            error = float(np.linalg.norm(ours - expected) / np.linalg.norm(expected))
        allowed = max(TOLERANCE, TIMES_EAGER * self.rows[row["case"], "eager"].get("error", 0))
        row["status"] = "ok" if error <= allowed else "wrong"
        if math.isfinite(error):
            row["error"] = error

    def batch(self, jobs: list[list[Entry]]) -> None:
        checked_by = self.deadline - TIMING_SECONDS * self.on_gpu
        if time.monotonic() > checked_by:
            return
        with contextlib.ExitStack() as stack:
            workers = [
                stack.enter_context(contextlib.closing(Worker(job, self.on_gpu))) for job in jobs
            ]
            ready = []
            for worker, job in zip(workers, jobs, strict=True):
                for number, entry in enumerate(job):
                    row = self.rows[entry.case, entry.contender]
                    row |= worker.answer(checked_by)
                    if "sample" in row:
                        self._check(row)
                    print(f"{entry.case}, {entry.contender}: {row['status']}", file=sys.stderr)
                    if self.on_gpu and row["status"] == "ok" and entry.contender != REFERENCE:
                        ready.append((worker, number, row))
            for worker, number, row in ready:
                row |= worker.answer(self.deadline, time_entry=number)


def _jobs(entries: list[Entry], on_gpu: bool, at_once: int) -> list[list[Entry]]:
    """A process each. A model on a GPU has its own, for its cold start and peak memory.

    A contender that compiles spreads its kernels over several, so that it holds no batch up.
    """
    jobs, seen = defaultdict(list), Counter()
    for entry in entries:
        seen[entry.contender] += 1
        ways = 1 if entry.contender in (REFERENCE, "eager") else max((at_once - 2) // 2, 1)
        alone = on_gpu and entry.part == "models"
        jobs[entry.contender, entry.case if alone else seen[entry.contender] % ways].append(entry)
    return list(jobs.values())


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="kernels, models, or words from the names of cases")
    parser.add_argument("--interpret", action="store_true", help="tiny sizes, no GPU, no timings")
    parser.add_argument("--quick", action="store_true", help="models of four layers")
    parser.add_argument(
        "--minutes", type=float, default=120, help="leave out what has not run by then"
    )
    parser.add_argument(
        "--jobs", type=int, default=1, help="processes at once; they share the cores"
    )
    parser.add_argument("--out", type=Path, default=Path("build/gpu-benchmark"))
    options = parser.parse_args()
    if options.jobs < 1 or not 0 < options.minutes <= 10_000:
        parser.error("--jobs must be at least 1, and --minutes between 0 and 10,000")
    if not options.interpret and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; --interpret checks the same cases without one")
    return options


def main() -> None:
    options = _options()
    on_gpu = not options.interpret
    size = "tiny" if options.interpret else "quick" if options.quick else "full"
    entries = [
        entry
        for entry in (*kernel_cases.entries(on_gpu), *model_cases.entries(size))
        if any(word.lower() in f"{entry.part} {entry.case}" for word in options.only or [""])
    ]
    if not entries:
        sys.exit(f"no case matches {' or '.join(options.only)}")
    options.out.mkdir(parents=True, exist_ok=True)
    run, jobs = Run(entries, on_gpu, options.minutes), _jobs(entries, on_gpu, options.jobs)
    for first in range(0, len(jobs), options.jobs):
        run.batch(jobs[first : first + options.jobs])

    rows = [
        {key: value for key, value in row.items() if key != "sample"}
        for row in run.rows.values()
        if row["contender"] != REFERENCE or row["status"].startswith("failed")
    ]
    setting: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if on_gpu else "Triton's interpreter",
        "torch": torch.__version__,
        "triton": triton.__version__,
        "models": size,
        "jobs": options.jobs,
    }
    report.write(rows, setting, options.out)
    print(f"Wrote results.txt, results.json and results.png in {options.out}")
    faulty = [r for r in rows if r["contender"].startswith("phisdk") and r["status"] != "ok"]
    sys.exit(bool(faulty))


if __name__ == "__main__":
    main()
