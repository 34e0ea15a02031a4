"""One OpenCL device with one in-order queue."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pyopencl as cl

from phisdk.plugin import Bytes, CTarget, DataType, Device, errors, fork_safe_lock

INSTALL = "install your vendor's driver, or `sudo apt-get install pocl-opencl-icd` for the CPU"
GPU_GROUP = 128
TINY = "// Not worth optimizing."


@cache
def find_devices() -> list[Any]:
    """The usable devices of every platform, processors last."""
    # PoCL would compile each kernel again at its first launch, although it has the binary.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise errors.UnavailableError(f"there is no OpenCL platform ({error}); {INSTALL}") from None
    found: list[Any] = []
    for platform in platforms:
        # A driver without its hardware must not hide the others.
        with contextlib.suppress(cl.Error):
            found += filter(is_usable, platform.get_devices())
    if not found:
        raise errors.UnavailableError(f"no OpenCL platform has a usable device; {INSTALL}")
    return sorted(found, key=is_processor)


def is_usable(device: Any) -> bool:
    has_int64 = device.profile == "FULL_PROFILE" or "cles_khr_int64" in device.extensions.split()
    return bool(
        device.available and device.compiler_available and device.endian_little and has_int64
    )


def is_processor(device: Any) -> bool:
    return bool(device.type & cl.device_type.CPU)


class OpenCL(Device):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.info = find_devices()[index]
        self.capacity = self.info.global_mem_size
        self.context = cl.Context([self.info])
        self.queue = cl.CommandQueue(self.context)
        forced = os.environ.get("PHISDK_OPENCL_SCHEDULE", "").strip().lower()
        if forced not in ("", "gpu"):
            raise ValueError(f"PHISDK_OPENCL_SCHEDULE can only be 'gpu', not {forced!r}")
        self.uses_groups = bool(forced) or not is_processor(self.info)
        largest = 1 << self.info.max_work_group_size.bit_length() - 1
        self.group = min(GPU_GROUP, largest) if self.uses_groups else 1
        self.lanes = 4 if self.uses_groups else self.info.native_vector_width_float
        self.options = ["-w", f"-DGROUP={self.group}", f"-DLANES={self.lanes}"]
        if self.info.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self.options.append("-cl-fp32-correctly-rounded-divide-sqrt")

    @classmethod
    def count(cls) -> int:
        return len(find_devices())

    @classmethod
    def describe(cls, index: int) -> str:
        device = find_devices()[index]
        return f"{device.name.strip()} ({device.platform.name}), {device.global_mem_size >> 20} MiB"

    def stores(self, dtype: DataType) -> bool:
        return dtype is not DataType.float64 or "cl_khr_fp64" in self.info.extensions.split()

    def alloc(self, nbytes: int) -> Any:
        if nbytes > self.info.max_mem_alloc_size:
            raise MemoryError(f"a buffer holds at most {self.info.max_mem_alloc_size:,} bytes")
        try:
            buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, nbytes)
            # Drivers allocate lazily, and would report a lack of room at some later launch.
            undefined = cl.mem_migration_flags.CONTENT_UNDEFINED
            cl.enqueue_migrate_mem_objects(self.queue, [buffer], undefined)
        except cl.Error as error:
            if error.what.is_out_of_memory():
                raise MemoryError(str(error)) from error
            raise
        return buffer

    def free(self, handle: Any) -> None:
        handle.release()

    def write(self, handle: Any, offset: int, host: Bytes) -> None:
        cl.enqueue_copy(self.queue, handle, host, dst_offset=offset)

    def read(self, handle: Any, offset: int, host: Bytes) -> None:
        cl.enqueue_copy(self.queue, host, handle, src_offset=offset)

    def copy(
        self, handle: Any, offset: int, peer: Device, source: Any, source_offset: int, nbytes: int
    ) -> bool:
        if peer is self:
            where = {"dst_offset": offset, "src_offset": source_offset, "byte_count": nbytes}
            cl.enqueue_copy(self.queue, handle, source, **where)
        return peer is self

    def synchronize(self) -> None:
        self.queue.finish()

    def target(self) -> CTarget:
        info, groups = self.info, self.uses_groups
        names = [info.platform.version, info.name, info.driver_version, *self.options]
        return CTarget(
            toolchain=" ".join(names),
            threads=info.max_compute_units * (1024 if groups else 1),
            grain=1 if groups else 16384,
            vector_bytes=4 * self.lanes,
            registers=32 if self.lanes == 16 else 16,
            private_bytes=512 << 10,
            argument_bytes=info.max_parameter_size,
            group_size=self.group,
            shared_bytes=min(info.local_mem_size, 48 << 10),
            atomic_bytes=8 if "cl_khr_int64_base_atomics" in info.extensions.split() else 4,
        )

    def compile(self, source: str) -> bytes:
        # Tiny kernels gain nothing, and PoCL 3.1 gets some optimized kernels with barriers wrong.
        as_written = is_processor(self.info) and (self.uses_groups or source.startswith(TINY))
        options = self.options + ["-cl-opt-disable"] * as_written
        return bytes(cl.Program(self.context, source).build(options, cache_dir=False).binaries[0])

    def load(self, binary: bytes) -> Callable[..., None]:
        program = cl.Program(self.context, [self.info], [binary]).build(self.options)
        kernel, queue, lock = cl.Kernel(program, "phi_kernel"), self.queue, fork_safe_lock()
        kernel.set_scalar_arg_dtypes([np.void, *[None] * (kernel.num_args - 1)])
        group = self.group

        def run(items: int, arguments: bytes, *buffers: Any) -> None:
            # The kernel object holds the arguments until the launch is queued.
            with lock:
                kernel(queue, (items * group,), (group,), arguments, *buffers)

        return run
