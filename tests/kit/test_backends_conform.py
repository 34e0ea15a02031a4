"""The bundled and the example backends, against the kit."""

import pytest

from phisdk import DataType, Place
from phisdk.dispatch.op import OPS
from phisdk.testing import conform
from phisdk.testing.cases import Case, arguments_of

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


@pytest.mark.parametrize(
    ("backend", "checks"), [("sim", ""), ("sim_xpu", ""), ("primitives_only", "samples hazards")]
)
def test_float32_conforms(backend, checks):
    report = conform(backend, dtypes="float32", checks=checks)
    assert_conforms(report)
    assert bool(report.counts["fallback"]) == (backend == "sim_xpu")


@pytest.mark.parametrize("op", [op for op in OPS.values() if op.samples], ids=str)
def test_the_script_of_each_sample_makes_the_same_call(op, monkeypatch):
    made = []
    monkeypatch.setattr("phisdk.testing.check", lambda place, name, **call: made.append(call))
    for sample in op.samples:
        arguments = arguments_of(sample, op, DataType.float32)
        exec(Case("", [arguments]).script(Place("sim"), op), {})
        assert made.pop() == {n: v.name if type(v) is DataType else v for n, v in arguments.items()}


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_everything_conforms(backend):
    report = conform(backend)
    assert_conforms(report)
    fell_back = any(result.routes.get("fallback") for result in report.results)
    assert fell_back == (backend in ("sim_xpu", "memory_only"))
