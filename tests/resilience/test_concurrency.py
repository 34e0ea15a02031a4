"""Threads, forks, and load that goes on."""

import gc
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import phisdk
from phisdk import errors, ops
from phisdk.dispatch import plan_cache
from support.plugins import Memory, toy


def test_settings_and_traces_stay_in_their_thread():
    x = ops.ones(2, place="sim")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with phisdk.config(fallback="error", force_fallback="*"), phisdk.trace() as trace:
            assert pool.submit(lambda: ops.neg(x).tolist()).result() == [-1, -1]
    assert (trace.launches, trace.bytes_moved) == ({}, 0)


@pytest.mark.parametrize("any_place", ["sim", "opencl", "gpu_interp"], indirect=True)
def test_no_thread_reads_the_result_of_a_late_error(any_place):
    x = ops.ones(2, "int64", any_place)
    quotient = x // (x - 1)
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(ZeroDivisionError):
            pool.submit(quotient.numpy).result()
        assert pool.submit(lambda: (x + 1).tolist()).result() == [2, 2]
    with pytest.raises(ZeroDivisionError):
        quotient.numpy()
    assert (x + 1).tolist() == [2, 2]


def test_a_late_error_that_names_no_thread_still_reaches_the_one_that_queued_it(register):
    failures = []

    class Failing(Memory):
        def synchronize(self):
            if failures:
                raise failures.pop()

    register(toy(device=Failing))
    x = phisdk.tensor([1, 2], "toy")
    failures.append(RuntimeError("a kernel trapped"))
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(errors.DeviceError, match="a kernel trapped"):
            pool.submit(phisdk.synchronize, "toy").result()
        assert pool.submit(x.tolist).result() == [1, 2]
    with pytest.raises(errors.DeviceError, match="a kernel trapped"):
        x.tolist()
    assert x.tolist() == [1, 2]


def _in_child(place, results):
    try:
        results.put((ops.ones(2, place=place) + 1).tolist())
    except errors.DeviceLostError as error:
        results.put(str(error))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_a_working_device_or_a_clear_error(register):
    register(toy())
    ops.empty(1, place="toy")
    stop = threading.Event()

    def keep_busy():
        while not stop.is_set():
            ops.exp(ops.ones(50_000, place="sim")).numpy()

    context = multiprocessing.get_context("fork")
    with ThreadPoolExecutor(1) as pool:
        busy, answers = pool.submit(keep_busy), []
        try:
            for place in ["sim"] * 5 + ["toy"]:
                results = context.Queue()
                child = context.Process(target=_in_child, args=(place, results), daemon=True)
                child.start()
                answers.append(results.get(timeout=60))
                child.join()
        finally:
            stop.set()
        busy.result()
    assert answers[:5] == [[2, 2]] * 5
    assert "forked" in answers[5]


OPS_PER_STEP = 50


def _churn(seed, steps):
    """Ops over shapes that keep changing, each step checked against the definition."""
    rng = np.random.default_rng(seed)
    for _ in range(steps):
        values = rng.integers(-9, 9, rng.integers(1, 40, 3))
        x = total = phisdk.tensor(values, rng.choice(["cpu", "sim:0", "sim:1"]).item())
        for _ in range(OPS_PER_STEP // 2 - 2):
            total = ops.add(ops.abs(total), x)
        expected = values
        for _ in range(OPS_PER_STEP // 2 - 2):
            expected = abs(expected) + values
        assert ops.sum(total.to("sim:1"), (0, 2)).tolist() == expected.sum((0, 2)).tolist()


@pytest.mark.parametrize("count", [30_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_a_soak_from_eight_threads_is_right_and_flat(count, monkeypatch):
    monkeypatch.setattr(plan_cache, "MAX_PLANS", min(plan_cache.MAX_PLANS, count // 100))
    gc.collect()
    before, blocks = [phisdk.memory_stats(f"sim:{i}").allocated for i in (0, 1)], []
    with ThreadPoolExecutor(8) as pool:
        for quarter in range(4):
            seeds = range(8 * quarter, 8 * quarter + 8)
            list(pool.map(_churn, seeds, [-(-count // (32 * OPS_PER_STEP))] * 8))
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert [phisdk.memory_stats(f"sim:{i}").allocated for i in (0, 1)] == before
    assert blocks[3] < 1.05 * blocks[1]
    assert phisdk.memory_stats("sim:1").reserved < 1 << 30
