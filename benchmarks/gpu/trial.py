"""One contender on one case, and how a worker process checks and times it."""

import contextlib
import functools
import os
import statistics
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import triton.testing

REFERENCE = "float32 reference"
_SAMPLED = 2**16
_SECONDS_PER_ROUND = 0.03


class Trial(NamedTuple):
    call: Callable[[], torch.Tensor]
    facts: dict[str, float]  # "bytes" or "flops" in a call, where known
    context: Callable[[], Any] = contextlib.nullcontext


class Entry(NamedTuple):
    part: str  # "kernels" or "models"
    case: str
    contender: str
    build: Callable[[], Trial]


def _sample(result: torch.Tensor) -> Any:
    flat = result.detach().flatten()
    return flat[:: flat.numel() // _SAMPLED | 1].cpu().double().numpy()


def _seconds(call: Callable[[], Any], repeats: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def _first_call(entry: Entry, on_gpu: bool, kept: dict[str, Trial]) -> dict[str, Any]:
    torch.manual_seed(0)
    trial = entry.build()
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    with trial.context():
        found = {"sample": _sample(trial.call())}
        if entry.contender != REFERENCE:
            for _ in range(3 if on_gpu else 1):  # CUDA graphs are recorded on a later call
                _sample(trial.call())
            kept[entry.case] = trial
    if on_gpu and entry.part == "models":
        found["cold_s"] = time.perf_counter() - start
    return found


def _timings(entry: Entry, trial: Trial) -> dict[str, float]:
    with trial.context():
        repeats = max(1, round(_SECONDS_PER_ROUND / _seconds(trial.call, 2)))
        found = {
            "wall_us": 1e6 * statistics.median(_seconds(trial.call, repeats) for _ in range(5))
        }
        if entry.part == "models":
            return found | {"peak_mib": torch.cuda.max_memory_reserved() / 2**20}
        device = 1e3 * triton.testing.do_bench(trial.call, warmup=2, rep=20, return_mode="median")
    found["device_us"] = device
    if "flops" in trial.facts:
        return found | {"tflop_s": trial.facts["flops"] / device / 1e6}
    return found | {"gb_s": trial.facts["bytes"] / device / 1e3}


def _attempt(step: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    try:
        return step()
    except Exception as error:
        summary = f"{type(error).__name__}: {error}".splitlines()[0][:100]
        return {"status": f"failed: {summary}", "traceback": traceback.format_exc()}


def work(parent: Connection, entries: Sequence[Entry], on_gpu: bool, caches: str) -> None:
    """Send each entry's first result, then time the entries that the parent names."""
    os.environ.update(TRITON_CACHE_DIR=caches, TORCHINDUCTOR_CACHE_DIR=caches, HF_HUB_OFFLINE="1")
    kept: dict[str, Trial] = {}
    # A full pipe would stall this process until the parent has heard from all before it.
    with ThreadPoolExecutor(1) as sender:
        for entry in entries:
            sender.submit(
                parent.send, _attempt(functools.partial(_first_call, entry, on_gpu, kept))
            )
    while True:
        entry = entries[parent.recv()]
        parent.send(_attempt(functools.partial(_timings, entry, kept[entry.case])))
