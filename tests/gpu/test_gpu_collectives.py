"""Two ranks, as threads of one process, through the code that a GPU runs over NCCL."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

torch = pytest.importorskip("torch")

import phisdk
from phisdk import ops
from phisdk_gpu import GpuDevice
from support.interop import assert_matches, to_phisdk

VALUES = torch.tensor([[1, 6, 3, 12], [5, 2, 7, 10]])
REDUCED = {
    "sum": VALUES.sum(0), "avg": VALUES.sum(0) // 2, "product": VALUES.prod(0),
    "min": VALUES.amin(0), "max": VALUES.amax(0),
    "band": VALUES[0] & VALUES[1], "bor": VALUES[0] | VALUES[1], "bxor": VALUES[0] ^ VALUES[1],
}  # fmt: skip


def finish(work):
    if work is not None:
        work.wait()


def exercise(place, store, rank):
    from phisdk_gpu.collectives import Collectives

    group = Collectives(phisdk.Place(place), store, rank, 2, timedelta(seconds=60))
    for dtype in (torch.float32, torch.int16, torch.int64):
        for op, expected in REDUCED.items():
            if op.startswith("b") and dtype.is_floating_point:
                continue
            own, half = to_phisdk(VALUES[rank].to(dtype), place), ops.empty(2, dtype, place)
            finish(group.reduce_scatter(half, own, op))
            assert_matches(half, expected.to(dtype)[2 * rank : 2 * rank + 2])
            finish(group.all_reduce(own, op))
            assert_matches(own, expected.to(dtype))
    data = VALUES.to(torch.uint8)
    own, both = to_phisdk(data[rank], place), ops.empty(8, "uint8", place)
    finish(group.all_gather(both, own))
    assert_matches(both, data.flatten())
    received = both[: (2, 6)[rank]]
    finish(group.all_to_all(received, own, [(1, 3)[rank]] * 2, [1, 3]))
    assert_matches(received, (data[:, 1:] if rank else data[:, :1]).flatten())
    finish(group.broadcast(own, 1))
    assert_matches(own, data[1])
    group.close()


def run_ranks(places):
    store = torch.distributed.HashStore()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(exercise, places, [store] * 2, range(2)))


def test_over_gloo(kernels):
    run_ranks(["gpu_interp"] * 2)


@pytest.mark.gpu
def test_over_nccl(gpu):
    if GpuDevice.count() < 2:
        pytest.skip("needs two GPUs")
    run_ranks(["gpu:0", "gpu:1"])
