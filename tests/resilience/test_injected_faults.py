"""What holds after each kind of fault."""

import gc
import inspect
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import phisdk
from phisdk import errors, ops
from phisdk_sim import SimDevice, kernels


@pytest.fixture
def device(register):
    """A simulator of the test's own, which it may lose."""
    register(phisdk.Backend("flaky", SimDevice, api=1, load=kernels.mirror_cpu))
    return phisdk.get_device("flaky")


def allocated():
    gc.collect()
    return phisdk.memory_stats("flaky").allocated


def test_out_of_memory_empties_the_caches_and_retries(device):
    device.capacity = 1 << 20
    ops.empty(200_000, place="flaky")
    kept = ops.ones(150_000, place="flaky")
    with pytest.raises(errors.OutOfMemoryError, match=r"600,000 bytes.*in use.*1,048,576"):
        ops.add(kept, 1)
    assert ops.sum(kept).item() == 150_000


def test_one_failed_allocation_goes_unnoticed(device):
    with device.inject("alloc") as fault:
        assert ops.ones(3, place="flaky").tolist() == [1, 1, 1]
    assert fault.fired == 1


def test_a_failed_kernel_names_its_op_kernel_and_device(device):
    x = ops.ones(3, place="flaky")
    before = allocated()
    with (
        device.inject("launch"),
        pytest.raises(errors.KernelError, match=r"exp \(kernel \w+\).*flaky:0"),
    ):
        ops.exp(x)
    assert (allocated(), x.tolist()) == (before, [1, 1, 1])


@pytest.mark.parametrize("kind", ["alloc", "copy", "launch"])
def test_a_failure_before_the_kernel_leaves_in_place_arguments_alone(device, kind):
    x = ops.ones(3, place="flaky")
    with device.inject(kind, times=2), pytest.raises(phisdk.PhiError, match="flaky:0"):
        ops.add_(x, ops.ones(3))
    assert x.tolist() == [1, 1, 1]


def test_a_late_error_names_the_op_that_caused_it(device):
    x = ops.ones(3, place="flaky")
    with device.inject("late"):
        ops.tanh(x)
    unrelated = ops.neg(x)
    with pytest.raises(errors.KernelError, match="flaky:0: tanh: injected"):
        unrelated.numpy()
    assert unrelated.tolist() == [-1, -1, -1]


def test_a_lost_device_fails_fast_and_leaves_the_others_working(device):
    x, y = ops.ones(3, place="flaky:0"), ops.ones(3, place="flaky:1")
    with device.inject("lost"), pytest.raises(errors.DeviceLostError):
        ops.neg(x)
    for use in (x.numpy, lambda: ops.neg(x), lambda: ops.neg_(x), lambda: ops.add(y[:1], x)):
        with pytest.raises(errors.DeviceLostError, match="flaky:0 is lost"):
            use()
    assert ops.neg(y).tolist() == [-1, -1, -1]


def test_writing_past_a_block_is_caught_by_its_guard(device):
    x = ops.ones(64, place="flaky")
    np.lib.stride_tricks.as_strided(device.view(x), (65,))[-1] = 0
    del x
    with pytest.raises(errors.DeviceError, match="outside its memory"):
        phisdk.empty_cache("flaky")


def test_ctrl_c_during_a_wait_loses_no_queued_work(device):
    x = ops.zeros(3, place="flaky")
    device.launch("an interrupt", os.kill, os.getpid(), signal.SIGINT)
    ops.add_(x, 1)
    with pytest.raises(KeyboardInterrupt):
        x.numpy()
    assert ops.add_(x, 1).tolist() == [2, 2, 2]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_in_a_first_call_leaves_the_sdk_usable(device, without_collector):
    for line in range(1, 1500, 7):
        x, countdown = ops.ones(line, place="flaky"), iter(range(line, 0, -1))
        phisdk.synchronize("flaky")

        def interrupt(frame, event, argument, countdown=countdown):
            # Python looks for signals on entering a function, but not on closing a generator.
            is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
            # It drops an interrupt in the callback of one of its own weak containers.
            is_weak_callback = frame.f_code.co_name in ("remove", "_remove")
            if next(countdown, None) == 1 and not (is_generator or is_weak_callback):
                os.kill(os.getpid(), signal.SIGINT)

        try:
            sys.settrace(interrupt)
            ops.add(x, np.ones(line)).numpy()
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert ops.add(x, np.ones(line)).numpy().sum() == 2 * line


def test_exit_is_clean_with_work_still_queued():
    code = "from phisdk import ops; x = ops.ones(9, 'int64', 'sim'); y = x // 0; z = x + x"
    done = subprocess.run([sys.executable, "-W", "error", "-c", code], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
