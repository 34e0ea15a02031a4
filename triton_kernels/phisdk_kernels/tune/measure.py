"""Check, time and record every candidate setting of a problem."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import triton.testing

from ..launch import Machine, Spec, forget_plans, precompile
from ..launch.choice import Record, key_of, save_records
from ..launch.spec import FLOATS
from .trials import trial_for

Timer = Callable[[Callable[[], Any]], float]

_WORST_RELATIVE_ERROR = 0.02


def device_microseconds(function: Callable[[], Any]) -> float:
    return 1000 * triton.testing.do_bench(function, warmup=3, rep=15, return_mode="median")


def tune(
    machine: Machine, problems: Iterable[Any], timer: Timer = device_microseconds
) -> Iterator[tuple[str, Record]]:
    """Yields each result once it is saved. Plans made afterwards use them."""
    for key, problem in {key_of(problem): problem for problem in problems}.items():
        if problem.dtype in FLOATS and not getattr(problem, "ragged", False):
            record = _measure(machine, problem, timer)
            if record:
                save_records(machine, {key: record})
                forget_plans()
                yield key, record


def _measure(machine: Machine, problem: Any, timer: Timer) -> Record | None:
    trial = trial_for(problem, machine.device)
    if not trial.out.numel():
        return None
    expected, tensors = torch.empty_like(trial.out), (trial.out, *trial.inputs)
    trial.vendor(expected)
    plans = {
        settings: trial.planner(
            machine, *map(Spec.of, tensors), tf32=problem.tf32, settings=settings
        )
        for settings in problem.candidates(machine)
    }
    precompile(plans.values())
    times = {}
    for settings, plan in plans.items():
        trial.out.fill_(torch.nan)
        plan.run(*tensors)
        error = (trial.out - expected).norm(dtype=torch.float32)
        if not error <= _WORST_RELATIVE_ERROR * expected.norm(dtype=torch.float32):
            raise RuntimeError(f"{settings} gives a wrong result for {problem}")
        times[settings] = timer(functools.partial(plan.run, *tensors))
    best = min(times, key=times.__getitem__)
    return Record(tuple(best), times[best], timer(functools.partial(trial.vendor, expected)))
