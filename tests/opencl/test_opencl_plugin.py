"""The OpenCL plugin as a third party's: its size, its imports, and the devices that it finds."""

import ast
import sys
from types import SimpleNamespace

import pytest

import phisdk
from phisdk.testing import conform
from support.installing import ROOT, python
from support.opencl import require_opencl

SOURCES = sorted((ROOT / "plugins" / "opencl" / "phisdk_opencl").glob("*.py"))


def test_it_is_at_most_250_lines():
    assert 100 < sum(len(path.read_text().splitlines()) for path in SOURCES) <= 250


def test_it_imports_only_the_plugin_api():
    nodes = [node for path in SOURCES for node in ast.walk(ast.parse(path.read_text()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    others = {name for name in modules if name.partition(".")[0] not in sys.stdlib_module_names}
    assert others == {"phisdk.plugin", "phisdk_opencl.device", "numpy", "pyopencl"}


def test_without_a_driver_it_says_what_to_install(tmp_path, monkeypatch):
    require_opencl()
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    error = python("-c", "import phisdk; phisdk.get_device('opencl')").stderr
    assert "UnavailableError" in error and "apt-get install pocl-opencl-icd" in error


def test_usable_devices_of_every_platform_are_found_with_processors_last(monkeypatch):
    require_opencl()
    import pyopencl as cl

    from phisdk_opencl.device import find_devices

    def device(kind, **changes):
        fit = {"available": 1, "compiler_available": 1, "endian_little": 1, "extensions": ""}
        return SimpleNamespace(**fit | {"type": kind, "profile": "FULL_PROFILE"} | changes)

    def without_hardware():
        raise cl.RuntimeError("clGetDeviceIDs failed")

    processor, gpu = device(cl.device_type.CPU), device(cl.device_type.GPU)
    unfit = [device(gpu.type, compiler_available=0), device(gpu.type, profile="EMBEDDED_PROFILE")]
    listings = [lambda: [processor], without_hardware, lambda: [*unfit, gpu]]
    platforms = [SimpleNamespace(get_devices=listing) for listing in listings]
    monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
    assert find_devices.__wrapped__() == [gpu, processor]


def test_a_buffer_past_the_limit_is_out_of_memory():
    limit = require_opencl().info.max_mem_alloc_size
    with pytest.raises(phisdk.errors.OutOfMemoryError):
        phisdk.ops.empty((limit + 1,), dtype="uint8", place="opencl")


@pytest.mark.parametrize(
    "chosen",
    [
        pytest.param({"checks": "runtime"}, id="runtime"),
        pytest.param({"ops": "add matmul", "dtypes": "float32"}, id="two ops"),
        pytest.param({}, id="everything", marks=[pytest.mark.slow, pytest.mark.timeout(7200)]),
    ],
)
def test_it_conforms_with_no_fallback(chosen):
    require_opencl()
    report = conform("opencl", **chosen)
    assert report.ok, "\n".join(f"{r.name}, {f}" for r in report.results for f in r.failures)
    assert not report.counts["expected"]
    assert not any(result.routes.get("fallback") for result in report.results)
