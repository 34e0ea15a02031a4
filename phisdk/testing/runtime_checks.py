"""Checks of a `Device` itself. Each takes a place, and raises `Mismatch` if it fails."""

from __future__ import annotations

import gc
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from phisdk import ops
from phisdk.core.device import Bytes
from phisdk.core.dtype import DataType
from phisdk.core.errors import LimitError, OutOfMemoryError
from phisdk.core.meta import TensorMeta
from phisdk.core.place import Place
from phisdk.core.runtime import Runtime
from phisdk.core.storage import Storage
from phisdk.core.tensor import Tensor
from phisdk.core.transfer import copy_bytes
from phisdk.dispatch.config import config
from phisdk.dispatch.discovery import get_backend, get_runtime
from phisdk.testing.calls import check
from phisdk.testing.given import Given
from phisdk.testing.guards import download
from phisdk.testing.programs import programs
from phisdk.testing.results import Mismatch
from phisdk.tools.closeness import Array, Tolerance, difference

Check = Callable[[str], None]
_SMALL_CAPACITY = 1 << 30


def _noise(nbytes: int, seed: int = 0) -> Bytes:
    return np.random.default_rng(seed).integers(0, 256, nbytes, np.uint8)


def _upload(runtime: Runtime, host: Bytes) -> Storage:
    storage = runtime.allocate(len(host))
    runtime.write(storage.handle, 0, host)
    return storage


def _expect(actual: Array, expected: Array, what: str) -> None:
    if found := difference(actual, expected, Tolerance(0, 0)):
        raise Mismatch(f"{what}: {found}")


def _holds(storage: Storage, expected: Bytes, what: str) -> None:
    _expect(download(storage, 0, len(expected)), expected, what)


def _working_dtype(place: str) -> DataType:
    stored = get_backend(Place(place)).stores(get_runtime(place))
    return next(d for d in (DataType.float32, DataType.float16, *stored[::-1]) if d in stored)


def round_trip(place: str) -> None:
    """Bytes come back as they went, at any size."""
    for nbytes in (1, 3, 255, 257, 65_537, (1 << 20) + 1):
        host = _noise(nbytes)
        _holds(_upload(get_runtime(place), host), host, f"{nbytes} bytes written and read back")


def offsets(place: str) -> None:
    """Reads and writes honour their offset, and touch nothing else."""
    runtime, expected = get_runtime(place), _noise(1000)
    storage = _upload(runtime, expected)
    for start, nbytes in (1, 1), (3, 250), (512, 64), (999, 1):
        where = f"{nbytes} bytes at offset {start}"
        _expect(download(storage, start, nbytes), expected[start:][:nbytes], f"reading {where}")
        expected[start:][:nbytes] = part = _noise(nbytes, start)
        runtime.write(storage.handle, start, part)
        _holds(storage, expected, f"after writing {where}")


def zero_bytes(place: str) -> None:
    """A tensor with no elements can be made, copied and freed."""
    dtype = _working_dtype(place)
    found = ops.clone(ops.tensor(np.zeros((2, 0), dtype.numpy), place)).numpy()
    get_runtime(place).empty_cache()
    if found.shape != (2, 0):
        raise Mismatch(f"an empty tensor came back with shape {found.shape}")


def independence(place: str) -> None:
    """Live allocations never share memory, and neither does a tensor with its copy or source."""
    runtime = get_runtime(place)
    blocks = [_noise(nbytes, seed) for seed, nbytes in enumerate([256, 256, 1024, 300] * 4)]
    for storage, host in zip([_upload(runtime, host) for host in blocks], blocks, strict=True):
        _holds(storage, host, "a block, after writing to others")
    given = Given((67,), 1, 4, _working_dtype(place))
    original = given.on(place)
    clone = ops.clone(original)
    runtime.write(original.handle, 0, np.zeros(original.nbytes, np.uint8))
    _expect(clone.numpy(), given.array(), "a clone, after writing to the original")


def _copies(target: Runtime, source: Runtime) -> None:
    expected, sent = _noise(1000), _noise(1000, 1)
    to, origin = _upload(target, expected), _upload(source, sent)
    for offset, start, nbytes in (0, 0, 100), (301, 7, 333), (990, 500, 10):
        copy_bytes(to, offset, origin, start, nbytes)
        expected[offset:][:nbytes] = sent[start:][:nbytes]
    _holds(origin, sent, "the source of a copy")
    source.write(origin.handle, 0, _noise(1000, 2))
    _holds(to, expected, f"after copies from {source.place} to {target.place}")


def device_copies(place: str) -> None:
    """Copies within the device honour both offsets."""
    _copies(get_runtime(place), get_runtime(place))


def other_devices(place: str) -> None:
    """Copies reach the backend's other devices, and kernels run where their tensors are."""
    here = Place(place)
    for index in range(get_backend(here).count()):
        if (there := Place(here.backend, index)) is not here:
            _copies(get_runtime(there), get_runtime(here))
            _copies(get_runtime(here), get_runtime(there))
            x = Given((5, 5), dtype=_working_dtype(str(there)))
            check(there, ops.add, x=x, y=x)
            check(there, ops.matmul, a=x, b=x)


def source_lifetime(place: str) -> None:
    """A write has read its source when it returns, unless the device sets `queues_writes`."""
    runtime = get_runtime(place)
    for nbytes in (100, 4 << 20):
        host = _noise(nbytes)
        storage = _upload(runtime, host)
        host[:] = 0
        _holds(storage, _noise(nbytes), "after reusing the source of a write (set queues_writes?)")


def ordering(place: str) -> None:
    """Writes, copies, kernels and reads take effect in the order in which they were issued."""
    dtype = _working_dtype(place).numpy
    x, seen = ops.tensor(np.zeros(50_000, dtype), place), []
    for step in range(8):
        ops.copy_(x, np.full(50_000, step, dtype))
        seen.append(ops.add(ops.clone(x), x))
    for step, value in enumerate(seen):
        _expect(value.numpy(), np.full(50_000, 2 * step, dtype), f"step {step} of a chain")


def threads(place: str) -> None:
    """Several threads can use the device at once."""
    dtype = _working_dtype(place).numpy

    def work(number: int) -> None:
        host = np.full(1000, number, dtype)
        with config(fallback="allow"):
            for _ in range(10):
                x = ops.tensor(host, place)
                _expect(ops.add(x, x).numpy(), host + host, f"thread {number}")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def write_back(place: str) -> None:
    """An op that falls back still writes into the user's view, and only there."""
    x = Given((3, 5), dtype=_working_dtype(place), layout="gapped")
    with config(force_fallback="*"):
        check(place, ops.add, x=x, y=1, out="x")


def out_of_memory(place: str) -> None:
    """An impossible request raises `MemoryError`, and the device goes on working."""
    try:
        get_runtime(place).allocate(1 << 50)
    except OutOfMemoryError:
        round_trip(place)
    else:
        raise Mismatch("allocating a petabyte succeeded; `alloc` must raise MemoryError")


def leaks(place: str) -> None:
    """Kernels let go of their tensors, and `free` gives memory back."""
    runtime = get_runtime(place)
    host = np.ones((256, 256), _working_dtype(place).numpy)

    def held_after(rounds: int) -> tuple[int, int]:
        for _ in range(rounds):
            x = ops.tensor(host, place)
            ops.matmul(ops.add(x, x)[:1], x).numpy()
            del x
            runtime.empty_cache()
        gc.collect()
        return runtime.memory_stats().allocated, tracemalloc.get_traced_memory()[0]

    held_after(1)
    tracemalloc.start()
    try:
        before, after = held_after(2), held_after(8)
    finally:
        tracemalloc.stop()
    for where, old, new in zip(("tensors", "host memory"), before, after, strict=True):
        if new - old > 4 * host.nbytes:
            raise Mismatch(f"8 rounds of add and matmul left {new - old:,} bytes in {where}")
    if (runtime.device.capacity or _SMALL_CAPACITY + 1) <= _SMALL_CAPACITY:
        whole_memory(place)


def whole_memory(place: str) -> None:
    """More than the device's capacity can pass through it, a piece at a time."""
    runtime = get_runtime(place)
    for _ in range(24 if runtime.device.capacity else 0):
        runtime.allocate((runtime.device.capacity or 0) // 16)
        runtime.empty_cache()


def far_addresses(place: str) -> None:
    """A view that reaches past element 2**31 is read correctly, or refused."""
    runtime, far = get_runtime(place), 2**31 + 64
    dtype = min(get_backend(Place(place)).stores(runtime), key=lambda d: (d.itemsize, d.kind == 0))
    values = np.array([1, 3], dtype.numpy)
    try:
        x = Tensor.allocate(TensorMeta(runtime.place, dtype, (2,), (far,)), runtime)
        for position, value in zip((0, far), values, strict=True):
            runtime.write(x.handle, position * dtype.itemsize, np.array([value]).view(np.uint8))
        _expect(ops.add(x, x).numpy(), values + values, "a stride past 2**31")
        _expect(ops.add(x[1:], x[1:]).numpy(), (values + values)[1:], "an offset past 2**31")
    except (LimitError, OutOfMemoryError):
        return


CHECKS: dict[str, list[Check]] = {
    "runtime": [
        round_trip, offsets, zero_bytes, independence, device_copies, other_devices,
        source_lifetime, ordering, threads, write_back, out_of_memory, leaks,
    ],
    "programs": [programs],
    "large": [whole_memory, far_addresses],
}  # fmt: skip
BY_NAME = {function.__name__: function for group in CHECKS.values() for function in group}
