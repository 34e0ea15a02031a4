"""The bundled and the example backends, against the kit."""

import pytest

from phisdk import DataType, Place, config
from phisdk.dispatch.op import OPS
from phisdk.testing import Report, conform
from phisdk.testing.cases import Case, arguments_of
from phisdk.testing.suite import Suite
from support.plugins import toy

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


def test_a_picky_kernel_is_tried_at_round_sizes_or_listed_as_untested(register):
    backend = toy()

    @backend.kernel("matmul", supports=lambda ctx: ctx.output().shape[-1] % 16 == 0)
    def tiled(ctx, out, a, b):
        raise ValueError("it ran")

    @backend.kernel("exp", supports=lambda ctx: ctx.output().numel > 10**9)
    def huge(ctx, out, x): ...

    register(backend)
    suite = Suite(Place("toy"), ["samples"])
    with config(fallback="allow"):
        results = [suite.run(f"{op}/float32", lambda *_: None) for op in ("matmul", "exp")]
    assert "it ran" in results[0].failures[0].message
    assert Report("toy", results).untested_kernels == ["huge (exp)"]
