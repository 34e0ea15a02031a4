"""Finding a device, sharing its memory, and the launch path against a stand-in driver."""

import os
import subprocess
import sys

import pytest

import phisdk
from phisdk import ops
from phisdk_gpu import device

LIST_DEVICES = """
import sys, phisdk, phisdk_gpu
try:
    phisdk.tensor(1, "gpu")
except phisdk.errors.UnavailableError as error:
    print(error)
try:
    phisdk_gpu.gpu_interp.count()
finally:
    print(sorted({"torch", "triton"} & set(sys.modules)))
"""


@pytest.mark.skipif(any(map(os.path.exists, device.DRIVER_FILES)), reason="there is a GPU driver")
def test_a_missing_gpu_is_explained_without_importing_torch():
    result = subprocess.run([sys.executable, "-c", LIST_DEVICES], capture_output=True, text=True)
    reason, imported = result.stdout.splitlines()
    assert "no NVIDIA or AMD driver" in reason
    assert imported == "[]"


def test_a_driver_beside_a_cpu_build_of_torch(kernels, monkeypatch, tmp_path):
    import torch

    monkeypatch.setattr(device, "DRIVER_FILES", (tmp_path,))
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", None)
    with pytest.raises(phisdk.errors.UnavailableError, match="neither CUDA nor ROCm"):
        device.GpuDevice.count()


def test_torch_tensors_are_adopted_without_a_copy(place):
    import torch

    base = torch.arange(24.0, device="cuda" if place == "gpu" else "cpu").view(4, 6)
    expected = base.clone()
    expected[1:, 1::2] *= 2
    adopted = ops.from_dlpack(base.requires_grad_()[1:, 1::2].T, place)
    ops.mul_(adopted, 2)
    assert torch.equal(base, expected)
    del base
    assert adopted[1].tolist() == [18, 30, 42]
    assert torch.from_dlpack(adopted).data_ptr() == adopted.array.data_ptr()


def test_memory_of_another_device_is_refused(place):
    import torch

    with pytest.raises(phisdk.errors.InvalidArgumentError, match="cannot share"):
        ops.from_dlpack(torch.empty(3, device="meta"), place)


def test_running_out_of_memory_leaves_the_device_usable(place):
    with pytest.raises(phisdk.errors.OutOfMemoryError):
        ops.empty((2**47,), place=place)
    assert ops.ones(2, place=place).tolist() == [1, 1]


@pytest.fixture
def standing_in(kernels, planned_for):
    with kernels.stand_in(execute=True) as machine, planned_for("standing_in", machine) as place:
        yield place, machine.driver


def test_launches_use_the_tensors_device_and_the_current_stream(standing_in):
    place, driver = standing_in
    x = phisdk.tensor([1.0, 2.0, 3.0], place)
    driver.device, driver.stream = 1, 77
    assert (x + x).tolist() == [2, 4, 6]
    assert [(launch.device, launch.stream) for launch in driver.launches] == [(0, 77)]
    assert driver.device == 1


def test_no_promise_of_alignment_is_broken(standing_in):
    place, driver = standing_in
    x = ops.arange(65, place=place)
    assert (x[:64] + x[1:]).tolist() == list(range(1, 129, 2))
    for launch in driver.launches:
        for (position,), divisor in launch.divisors.items():
            assert launch.arguments[position] % divisor == 0


def test_new_sizes_and_numbers_compile_nothing(standing_in, monkeypatch):
    import triton

    place, _ = standing_in
    assert (phisdk.tensor([1.0] * 7, place) * 2.0).tolist() == [2] * 7
    monkeypatch.setattr(triton, "compile", None)
    assert (phisdk.tensor([1.0] * 3001, place) * 0.25).tolist() == [0.25] * 3001


def test_tf32_follows_torchs_setting_from_call_to_call(standing_in):
    import torch

    place, driver = standing_in
    x = ops.empty((32, 32), place=place)
    try:
        for setting in ("highest", "high", "highest"):
            torch.set_float32_matmul_precision(setting)
            x @ x
    finally:
        torch.set_float32_matmul_precision("highest")
    assert ["tf32" in launch.arguments for launch in driver.launches] == [False, True, False]


@pytest.mark.gpu
def test_float32_products_keep_every_bit_by_default(gpu):
    import torch

    for size in (64, 2048):
        x = ops.full((size, size), 1 + 2**-12, place=gpu)
        identity = ops.from_dlpack(torch.eye(size, device="cuda"), gpu)
        assert ops.amin(x @ identity).item() == 1 + 2**-12
        image = ops.conv2d(x.view(1, size, size, 1), identity.view(size, size, 1, 1))
        assert ops.amin(image).item() == 1 + 2**-12


@pytest.mark.gpu
def test_work_is_ordered_on_a_side_stream(gpu):
    import torch

    with torch.cuda.stream(torch.cuda.Stream()):
        slow = torch.ones(4096, 4096, device="cuda")
        for _ in range(20):
            slow = slow @ slow / 4096
        assert ops.amax(ops.from_dlpack(slow + 1, gpu)).item() == 2


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.timeout(3600)
def test_conforms(gpu):
    """The tox environment plugin-gpu does the same for gpu_interp."""
    from phisdk.testing import conform

    assert conform(gpu).ok
