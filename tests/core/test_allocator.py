"""The caching allocator: who owns a handle, limits on a buffer, and Ctrl-C."""

import gc
import signal
import sys

import pytest

import phisdk
from phisdk import errors, ops
from phisdk.core.allocator import block_size
from support.plugins import Memory, toy


class Buffer:
    """A handle that releases its memory when it is finalized, as `wgpu`'s do."""

    def __init__(self, nbytes):
        self.memory = bytearray(nbytes)

    def __del__(self):
        self.memory = None


class OwningHandles(Memory):
    def alloc(self, nbytes):
        return Buffer(nbytes)

    def write(self, handle, offset, host):
        handle.memory[offset : offset + len(host)] = host.tobytes()

    def read(self, handle, offset, host):
        host[:] = handle.memory[offset : offset + len(host)]


def test_a_handle_is_not_finalized_with_a_cycle_that_held_its_tensor(register):
    register(toy(device=OwningHandles))
    cycle = [phisdk.tensor([1, 2], "toy")]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert phisdk.tensor([3, 4], "toy").tolist() == [3, 4]
    assert phisdk.memory_stats("toy").reserved == block_size(16)


def test_a_finalizer_can_use_and_keep_the_tensors_of_its_cycle(register):
    register(toy())
    rescued = []

    class Holder:
        def __del__(self):
            rescued.append(self.tensor)

    holder = Holder()
    holder.tensor, holder.itself = phisdk.tensor([1, 2], "toy"), holder
    del holder
    gc.collect()
    newer = phisdk.tensor([3, 4], "toy")
    assert (rescued[0].tolist(), newer.tolist()) == ([1, 2], [3, 4])


def limited(limit, error, requests):
    class Limited(Memory):
        def alloc(self, nbytes):
            requests.append(nbytes)
            if nbytes > limit:
                raise error(f"a buffer holds at most {limit} bytes")
            return object()

    return toy(device=Limited)


@pytest.mark.parametrize(
    ("limit", "nbytes", "error"),
    [
        (100_000_000, 99_000_000, MemoryError),
        (100_000_000, 100_000_000, ValueError),
        (1000, 999, MemoryError),
    ],
)
def test_a_tensor_within_the_limit_on_a_buffer_fits(register, limit, nbytes, error):
    assert block_size(nbytes) > limit
    register(limited(limit, error, requests := []))
    for _ in range(3):
        assert ops.empty(nbytes, "uint8", "toy").nbytes == nbytes
    assert requests == [block_size(nbytes), nbytes]
    stats = phisdk.memory_stats("toy")
    assert (stats.allocated, stats.peak, stats.reserved) == (0, nbytes, nbytes)


@pytest.mark.parametrize(
    ("error", "raised"), [(MemoryError, errors.OutOfMemoryError), (ValueError, errors.DeviceError)]
)
def test_a_refused_allocation_gives_the_plugins_reason(register, error, raised):
    register(limited(100_000_000, error, []))
    with pytest.raises(raised, match=r"100,000,001 bytes.*at most 100000000 bytes"):
        ops.empty(100_000_001, "uint8", "toy")


def test_a_tensor_that_fits_only_unrounded_fills_the_device(register):
    from phisdk_sim import SimDevice

    register(toy(device=SimDevice))
    phisdk.get_device("toy").capacity = 1_000_000
    ops.empty(500_000, "uint8", "toy")
    x = ops.empty(1_000_000, "uint8", "toy")
    assert phisdk.memory_stats("toy").reserved == x.nbytes


def test_each_peak_lasts_until_it_is_reset(register):
    register(toy())
    ops.empty(4096, "uint8", "toy")
    kept = ops.empty(1024, "uint8", "toy")
    phisdk.empty_cache("toy")
    stats = phisdk.memory_stats("toy")
    assert (stats.allocated, stats.peak) == (1024, 4096)
    assert (stats.reserved, stats.peak_reserved) == (1024, 5120)
    kept.storage.runtime.reset_peak()
    stats = phisdk.memory_stats("toy")
    assert (stats.peak, stats.peak_reserved) == (1024, 1024)


def test_freeing_tensors_runs_no_python_code():
    """Python would swallow a Ctrl-C that landed there."""
    weight = ops.ones((7, 3, 1, 1), place="sim_xpu")
    tensors = [weight, ops.conv2d(ops.ones((1, 3, 2, 2), place="sim_xpu"), weight)]
    tensors.append(weight.as_strided((3, 1, 5), (1, 77, 2)))
    phisdk.synchronize("sim_xpu")
    assert weight.storage.derived
    del weight
    before, entered = phisdk.memory_stats("sim_xpu").allocated, []
    sys.settrace(lambda frame, event, argument: entered.append(frame.f_code.co_name))
    tensors.clear()
    sys.settrace(None)
    assert entered == []
    assert phisdk.memory_stats("sim_xpu").allocated <= before - 3 * block_size(1)


@pytest.mark.timeout(method="thread")
def test_ctrl_c_is_never_swallowed_and_loses_no_block(register, without_collector):
    register(toy())
    runtime = ops.empty(1, place="toy").storage.runtime
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in range(20, 520):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay / 1e6)
                for _ in range(1_000_000):
                    runtime.allocate(1)
    finally:
        signal.signal(signal.SIGALRM, previous)
    gc.collect()
    phisdk.empty_cache("toy")
    stats = phisdk.memory_stats("toy")
    assert (stats.allocated, stats.reserved) == (0, 0)
