"""The bundled and the example backends, against the kit."""

import pytest

from phisdk.testing import conform

BACKENDS = ["cpu", "sim", "sim_xpu", "memory_only", "primitives_only"]
pytestmark = pytest.mark.usefixtures("examples")


def assert_conforms(report):
    assert report.ok, "\n".join(f"{r.name}, {f}" for r in report.results for f in r.failures)
    assert not report.counts["expected"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_runtime_conforms(backend):
    report = conform(backend, checks="runtime")
    assert_conforms(report)
    assert report.counts["passed"] == len(report.results) > 10


@pytest.mark.parametrize("backend", ["sim", "sim_xpu", "primitives_only"])
def test_float32_conforms(backend):
    report = conform(backend, dtypes="float32")
    assert_conforms(report)
    assert bool(report.counts["fallback"]) == (backend == "sim_xpu")


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_everything_conforms(backend):
    report = conform(backend)
    assert_conforms(report)
    fell_back = any(result.routes.get("fallback") for result in report.results)
    assert fell_back == (backend in ("sim_xpu", "memory_only"))
