"""Triton kernels on a CUDA or ROCm device, `gpu`, and under Triton's interpreter, `gpu_interp`."""

from __future__ import annotations

from phisdk.plugin import ALL_DTYPES, Backend, hookimpl
from phisdk_gpu.device import GpuDevice, InterpretedDevice, TritonDevice


def _load(backend: Backend) -> None:
    from phisdk_gpu import registry

    registry.register(backend)


def make_backend(name: str, device: type[TritonDevice]) -> Backend:
    return Backend(name, device, api=1, dtypes=ALL_DTYPES, load=_load)


gpu = make_backend("gpu", GpuDevice)
gpu_interp = make_backend("gpu_interp", InterpretedDevice)


@hookimpl
def phisdk_backends() -> list[Backend]:
    return [gpu, gpu_interp]
