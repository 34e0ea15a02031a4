"""Running the kit, with the device in a worker process that is replaced when it dies."""

from __future__ import annotations

import contextlib
import fnmatch
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from typing import IO, Any, Self

from phisdk.core.dtype import DataType
from phisdk.core.errors import InvalidArgumentError, UnavailableError
from phisdk.core.place import Place
from phisdk.dispatch.op import OPS, find_op
from phisdk.testing.cases import CHECKS, DEFAULT_CHECKS
from phisdk.testing.results import Failure, Report, Result

TIMEOUT = 120.0
_LOG_LINES = 12
_MOST_GROWTH = 450 << 20
"""Some drivers never release a compiled kernel, so a worker that grows by more is replaced."""
_MOST_JOBS = 8
Names = str | Iterable[Any]


def _words(names: Names) -> list[str]:
    items = [names] if isinstance(names, str) else [getattr(n, "__name__", n) for n in names]
    return [word for item in items for word in re.findall(r"[^,;\s]+", str(item).lower())]


def _op_names(names: Names) -> list[str]:
    found = [fnmatch.filter(OPS, word) or [find_op(word).name] for word in _words(names)]
    return [name for matches in found for name in matches]


def _check_names(names: Names) -> list[str]:
    words = [name for w in _words(names) for name in (CHECKS if w == "all" else [w])]
    if unknown := [word for word in words if word not in CHECKS]:
        raise InvalidArgumentError(f"there is no check {unknown[0]!r}; use {', '.join(CHECKS)}")
    return words or list(DEFAULT_CHECKS)


class Session:
    """The kit for one device: `names` lists its checks and `run` runs one. Close it after use."""

    def __init__(self, place: str | Place, checks: Names = (), timeout: float = TIMEOUT) -> None:
        if not 0 < timeout < 1e6:
            raise InvalidArgumentError(f"the timeout must be a number of seconds, not {timeout}")
        self.place = str(Place(place))
        self.needless_expectations: list[str] = []
        self._setup = {"place": self.place, "checks": _check_names(checks), "timeout": timeout}
        self._worker: _Worker | None = None
        self.compiles = False
        """Whether the backend compiles its kernels. Known once the device has opened."""

    def names(self, ops: Names = (), dtypes: Names = ()) -> list[str]:
        """Picking `ops` or `dtypes` leaves out the runtime checks. `ops` may hold wildcards."""
        wanted = {"ops": _op_names(ops), "dtypes": [DataType(w).name for w in _words(dtypes)]}
        names: list[str] = self._ready().ask(wanted).get("names", [])
        if not names:
            raise InvalidArgumentError(f"{self.place} has nothing to check among those chosen")
        return names

    def run(self, name: str) -> Result:
        worker, start = self._ready(), time.perf_counter()
        answer = worker.ask({"run": name})
        excuse = answer.get("excuse", "")
        if "result" in answer:
            result = Result(**answer["result"])
            result.failures = [Failure(**failure) for failure in answer["result"]["failures"]]
        else:
            failure = Failure(
                answer.get("case", name), worker.last_words(), answer.get("script", "")
            )
            status, seconds = "expected" if excuse else "crashed", time.perf_counter() - start
            result = Result(name, status, 1, {}, [failure], excuse, seconds)
        if excuse and not result.failures:
            self.needless_expectations.append(name)
        if not answer.get("healthy") or answer.get("grown_bytes", 0) > _MOST_GROWTH:
            self.close()
        return result

    def _ready(self) -> _Worker:
        if self._worker is None:
            self._worker = worker = _Worker()
            answer = worker.ask(self._setup)
            if not answer.get("done"):
                reason = answer.get("error") or f"opening {self.place}: {worker.last_words()}"
                self.close()
                raise UnavailableError(reason)
            self.compiles = answer["compiles"]
        return self._worker

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Worker:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `stop`)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "phisdk.testing.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            text=True,
        )
        assert self._process.stdin and self._process.stdout
        self._requests: IO[str] = self._process.stdin
        self._answers: IO[str] = self._process.stdout

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        """Everything that the worker said, merged, until it was done or died."""
        self._log.seek(0)
        self._log.truncate()
        answer: dict[str, Any] = {}
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(request), file=self._requests, flush=True)
        while "done" not in answer and (line := self._answers.readline()).endswith("\n"):
            answer |= json.loads(line)
        return answer

    def last_words(self) -> str:
        code = self._process.wait()
        self._log.seek(0)
        log = self._log.read().decode(errors="replace")
        cause = (
            f"the process ended with {signal.strsignal(-code) if code < 0 else f'status {code}'}"
        )
        # Python's own report starts with the innermost call, and anything else ends with it.
        if dump := re.search(r"^(Fatal Python error|Timeout \()", log, re.MULTILINE):
            before = log[: dump.start()].splitlines()[-_LOG_LINES // 2 :]
            lines = before + log[dump.start() :].splitlines()[: _LOG_LINES // 2]
            cause = cause if dump[1].startswith("Fatal") else "it did not finish in time"
        else:
            lines = log.splitlines()[-_LOG_LINES:]
        return "\n".join([cause, *filter(None, lines)])

    def stop(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()
        self._answers.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._process.kill()
        self._process.wait()
        self._log.close()


def conform(
    place: str | Place,
    *,
    ops: Names = (),
    dtypes: Names = (),
    checks: Names = (),
    timeout: float = TIMEOUT,
    progress: Callable[[Result, int], None] | None = None,
    jobs: int | None = None,
) -> Report:
    """Run the kit on an installed backend. `progress` gets each result, and how many there are.

    A case that takes more than `timeout` seconds counts as a crash. `jobs` processes share the
    ops. By default that is one, or one for each core if the backend compiles its kernels.
    """
    if jobs is not None and jobs < 1:
        raise InvalidArgumentError(f"the kit needs at least one job, not {jobs}")
    start, results, lock = time.perf_counter(), {}, threading.Lock()

    def work(session: Session, batches: deque[list[str]]) -> None:
        with contextlib.suppress(IndexError):  # Another job took the last batch.
            while True:
                for name in batches.popleft():
                    result = session.run(name)
                    with lock:
                        results[name] = result
                        if progress:
                            progress(result, len(names))

    def help_out(session: Session) -> None:
        try:
            session.names(ops, dtypes)
        except UnavailableError:
            return  # The device admits one process at a time.
        work(session, by_op)

    with contextlib.ExitStack() as sessions:
        first = sessions.enter_context(Session(place, checks, timeout))
        names = first.names(ops, dtypes)
        groups = {op: list(x) for op, x in groupby(names, lambda name: name.partition("/")[0])}
        # The runtime's checks fill the device, so nothing runs beside them.
        work(first, deque([groups.pop("runtime", [])]))
        by_op = deque(groups.values())
        jobs = jobs or (min(os.cpu_count() or 1, _MOST_JOBS) if first.compiles else 1)
        count = min(jobs, len(by_op)) - 1
        others = [sessions.enter_context(Session(place, checks, timeout)) for _ in range(count)]
        with ThreadPoolExecutor(jobs) as pool:
            helping = [pool.submit(help_out, session) for session in others]
            try:
                work(first, by_op)
            finally:
                by_op.clear()
            for job in helping:
                job.result()
    needless = {name for session in (first, *others) for name in session.needless_expectations}
    in_order = [results[name] for name in names]
    seconds = time.perf_counter() - start
    return Report(first.place, in_order, seconds, [name for name in names if name in needless])
