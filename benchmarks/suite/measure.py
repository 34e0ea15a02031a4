"""What a case is, and how one is timed."""

import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch

import phisdk

Figures = dict[str, float]
"""By contender: phisdk first, then the peer that the gap is measured against, then any others."""

BATCH_SECONDS, ROW_SECONDS, LEAST_ROUNDS = 0.002, 0.12, 2


class Case(NamedTuple):
    label: str
    """Words to filter by: group, name, size, interface and place."""
    measure: Callable[[], Figures]
    goal: float | None = None
    """The largest gap allowed."""
    unit: str = "s"


def clock() -> float:
    """Processor time, children included, which other work on the machine hardly disturbs."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def race(calls: dict[str, Callable[[], Any]], place: str = "cpu", rounds: int = 0) -> Figures:
    """The best seconds of each warm call. They take turns, so that all meet the same noise."""

    def seconds(call: Callable[[], Any], count: int) -> float:
        start = clock()
        for _ in range(count):
            call()
        phisdk.synchronize(place)
        return (clock() - start) / count

    best = {name: seconds(call, 1) for name, call in calls.items()}
    end, left = clock() + ROW_SECONDS, rounds or LEAST_ROUNDS
    while (left := left - 1) >= 0 or clock() < end:
        for name, call in calls.items():
            best[name] = min(best[name], seconds(call, int(BATCH_SECONDS / best[name]) + 1))
    return best


def check(actual: Any, expected: torch.Tensor) -> None:
    """A wrong result is not worth timing."""
    if isinstance(actual, phisdk.Tensor):
        actual = torch.from_numpy(actual.astype("float64").numpy())
    scale = 1e-2 if expected.itemsize == 2 else 1e-3
    expected = expected.detach().double()
    atol = scale * expected.abs().max().item()
    torch.testing.assert_close(actual.detach().cpu().double(), expected, rtol=0, atol=atol)


def isolated(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` in a process that has done nothing but import."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers.modeling_utils", "phisdk.torch"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()
