"""The profile, its timeline and its list of missing kernels."""

import json
import time

import numpy as np
import pytest
from rich.console import Console

import phisdk
from phisdk import ops
from phisdk.dispatch.op import OPS
from phisdk.tools import profile, timeline
from phisdk.tools.missing import signature
from support.plugins import Memory, toy, view

X = np.ones((32, 32), np.float32)


@pytest.fixture(autouse=True)
def _quiet_fallback():
    with phisdk.config(fallback="allow"):
        yield


@pytest.fixture
def recorded():
    with profile() as recorded:
        x = phisdk.tensor(X, "sim_xpu")
        for _ in range(3):
            ops.softmax(ops.matmul(x, x))
    return recorded


def test_kernels_and_transfers_are_counted(recorded):
    assert {(row.name, row.place): (row.calls, row.nbytes) for row in recorded.rows()} == {
        ("matmul", "sim_xpu:0"): (3, 9 * X.nbytes),
        ("softmax", "cpu"): (3, 6 * X.nbytes),
        ("cpu to sim_xpu:0", "sim_xpu:0"): (4, 4 * X.nbytes),
        ("sim_xpu:0 to cpu", "cpu"): (3, 3 * X.nbytes),
    }
    assert recorded.peak_memory["sim_xpu:0"] >= 3 * X.nbytes
    assert json.loads(json.dumps(recorded.as_json()))["rows"][0]["calls"] in (3, 4)


def test_the_tables_print(recorded):
    console = Console(record=True, width=80)
    console.print(recorded.table(limit=3), recorded.missing_table())
    text = console.export_text()
    assert "1 more" in text and "def softmax(ctx, out, x):" in text


def test_the_trace_has_kernels_transfers_and_memory(recorded, tmp_path):
    recorded.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    places = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    found = {(places[e["pid"]], e.get("cat", e["ph"]), e["name"]) for e in events}
    assert found > {
        ("sim_xpu:0", "launch", "matmul"),
        ("sim_xpu:0", "transfer", "cpu to sim_xpu:0"),
        ("sim_xpu:0", "C", "memory"),
        ("host", "fallback", "softmax"),
    }
    op, fallback = (
        next(e for e in events if (e.get("cat"), e["name"]) == (kind, "softmax"))
        for kind in ("op", "fallback")
    )
    assert op["ts"] <= fallback["ts"] <= fallback["ts"] + fallback["dur"] <= op["ts"] + op["dur"]
    assert "float32[32, 32]" in op["args"]["call"]


def test_the_timeline_is_bounded_and_the_totals_are_not(monkeypatch, tmp_path):
    monkeypatch.setattr(timeline, "MOST_EVENTS", 5)
    with profile() as recorded:
        for _ in range(10):
            ops.neg(X)
    recorded.save_trace(tmp_path / "trace.json")
    assert json.loads((tmp_path / "trace.json").read_text())["otherData"]["dropped_events"] == 15
    assert recorded.rows()[0].calls == 10


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return now


def test_queued_time_belongs_to_the_kernel_that_queued_it(register, clock):
    queued = []

    class Queued(Memory):
        def synchronize(self):
            clock[0] += sum(queued)
            queued.clear()

    register(toy(device=Queued)).kernel(ops.neg)(lambda ctx, out, x: queued.append(5))
    with profile() as recorded:
        ops.neg(phisdk.tensor(X, "toy")).numpy()
    assert [(row.name, row.seconds) for row in recorded.rows() if row.seconds] == [("neg", 5)]


def test_missing_kernels_are_ranked_by_their_cost(register, clock):
    class SlowBus(Memory):
        def read(self, handle, offset, host):
            clock[0] += len(host)
            super().read(handle, offset, host)

    @register(toy(device=SlowBus)).kernel(ops.mul)
    def mul(ctx, out, x, y):
        view(out)[...] = view(x) * view(y)

    x = phisdk.tensor(X, "toy")
    with profile() as recorded:
        for function, argument in [(ops.exp, x[0]), (ops.square, x), *[(ops.relu, x)] * 2]:
            function(argument)
    found = recorded.missing_kernels()
    assert [(m.op, m.route, m.calls, m.bytes_moved, m.launches) for m in found] == [
        ("relu", "fallback", 2, 4 * X.nbytes, 0),
        ("exp", "fallback", 1, 2 * X[0].nbytes, 0),
        ("square", "decomposed", 1, 0, 1),
    ]
    assert (found[0].primitives, found[1].primitives) == (["copy", "maximum"], [])


def test_each_suggested_signature_takes_every_option():
    backend, scope = toy(), {}
    for op in OPS.values():
        exec(f"{signature(op)} pass", scope)
        backend.kernel(op)(scope[op.name])
    assert [kernel.ignores for kernel in backend.all_kernels()] == [()] * len(OPS)
