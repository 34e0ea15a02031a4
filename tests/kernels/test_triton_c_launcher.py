"""Send plans through Triton's own C launcher to a stub of the CUDA library, and compare what the
stub receives with the parameters that the machine code declares. This file is also the child."""

import ctypes
import dataclasses
import os
import re
import struct
import subprocess
import sys

import pytest

pytest.importorskip("triton")

import torch

_SUCCEEDING = """cuCtxGetCurrent cuCtxGetDevice cuCtxGetLimit cuCtxSetCurrent cuCtxSetLimit
cuDeviceGet cuDevicePrimaryCtxRetain cuDriverGetVersion cuFuncSetAttribute cuFuncSetCacheConfig
cuGetErrorString cuModuleGetFunction cuModuleLoadData cuModuleUnload cuPointerGetAttribute
cuPointerGetAttributes cuStreamIsCapturing"""
STUB = (
    "".join(f"int {name}() {{ return 0; }}\n" for name in _SUCCEEDING.split())
    + """
void (*on_launch)(unsigned *, void **);
int cuDeviceGetAttribute(int *value) { *value = 232448; return 0; }
int cuFuncGetAttribute(int *value) { *value = 1024; return 0; }
int cuTensorMapEncodeTiled(void **map, int type, int rank, void *base) { *map = base; return 0; }
int cuLaunchKernelEx(unsigned *grid, void *function, void **values) {
    on_launch(grid, values);
    return 0;
}
"""
)
FORMATS = {"i32": "i", "i64": "q", "fp32": "f"}
STREAM = 7


def packed(kind, value):
    """The bytes of each kernel parameter that an argument becomes."""
    if isinstance(kind, tuple):
        return [piece for pair in zip(kind, value, strict=True) for piece in packed(*pair)]
    if kind.startswith("tensordesc"):
        sizes = packed(("i32", "i32", "i64", "i64"), (*value.shape, *value.strides))
        return [struct.pack("Q", value.base.data_ptr()), *sizes]
    return [] if kind == "constexpr" else [struct.pack(FORMATS.get(kind, "Q"), value)]


def plans(machine):
    import phisdk_kernels as kernels

    def half(*shape):
        return kernels.Spec.dense(shape, torch.float16)

    large, q, k, image = half(4096, 4096), half(1, 4, 1, 64), half(1, 2, 999, 64), half(2, 8, 9, 9)
    offsets = kernels.Spec.dense((3,), torch.int64)
    yield kernels.plan_matmul(machine, large, large, large, half(4096))
    yield kernels.plan_matmul(machine, half(1, 64), half(1, 4096), half(4096, 64))
    yield kernels.plan_norm(machine, half(2**20, 4096), half(2**20, 4096), half(4096), eps=1e-5)
    yield kernels.plan_attention(machine, q, q, k, k, half(999))
    yield kernels.plan_attention(machine, k, k, k, k, None, offsets, offsets)
    yield kernels.plan_conv2d(machine, image, image, half(8, 8, 1, 1))
    yield kernels.plan_adamw(machine, 3, 5000, torch.float32, torch.float32, aligned=True)


def check_launches():
    from triton.backends.nvidia.driver import CudaLauncher, CudaUtils

    from phisdk_kernels import H100, Scalar
    from phisdk_kernels._triton.driver import StandInDriver

    expected, outcomes = [], []

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.c_void_p))
    def on_launch(config, values):
        head, pieces = expected[-1]
        received = [ctypes.string_at(values[i], len(piece)) for i, piece in enumerate(pieces)]
        outcomes.append(((*config[:3], config[8]), received) == (head, pieces))

    class Driver(StandInDriver):
        def launcher_cls(self, source, metadata):
            launcher, kinds = CudaLauncher(source, metadata), tuple(source.signature.values())

            def launch(*arguments):
                expected.append((arguments[:4], packed(kinds, arguments[9:])))
                launcher(*arguments)

            return launch

    hook = ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "on_launch")
    hook.value = ctypes.cast(on_launch, ctypes.c_void_p).value
    driver = Driver(H100.target, H100.shared_bytes, execute=False)
    driver.utils, driver.stream = CudaUtils(), STREAM
    with driver.activated():
        for plan in plans(dataclasses.replace(H100, driver=driver)):
            slots = enumerate(plan.parameters, 1)
            plan.run(*(i / 8 if isinstance(slot, Scalar) else i << 40 for i, slot in slots))
            for call, (head, pieces) in zip(plan.calls, expected[-len(plan.calls) :], strict=True):
                assert head == (*call.grid, STREAM)
                assert list(map(len, pieces)) == declared_sizes(call), call.kernel
    assert outcomes == [True] * len(expected), outcomes
    print(len(outcomes), "launches")


def declared_sizes(call):
    """Less the two scratch pointers that the launcher adds. A descriptor counts as its address."""
    from phisdk_kernels import H100
    from phisdk_kernels._triton.compiler import compile_kernel

    ptx = compile_kernel(call.signature(), H100.target).asm["ptx"]
    entry = re.search(r"\.entry.*?\)", ptx, re.DOTALL)[0]
    widths = re.findall(r"\.param (?:\.align \d+ )?\.[a-z](\d+)", entry)[:-2]
    return [8 if bits == "8" else int(bits) // 8 for bits in widths]


@pytest.mark.slow
def test_the_c_launcher_passes_what_the_machine_code_declares(tmp_path):
    library = tmp_path / "libcuda.so.1"
    build = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", library]
    subprocess.run(build, input=STUB, text=True, check=True)
    settings = {"LD_LIBRARY_PATH": str(tmp_path), "TRITON_LIBCUDA_PATH": str(tmp_path)}
    settings["TRITON_CACHE_DIR"] = str(tmp_path / "triton")  # keep the stub out of the user's
    child = [sys.executable, __file__]
    done = subprocess.run(child, env=os.environ | settings, capture_output=True, text=True)
    assert done.stdout == "9 launches\n", done.stderr


if __name__ == "__main__":
    check_launches()
