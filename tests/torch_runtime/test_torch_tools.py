"""PyTorch's profiler, memory statistics, `opcheck` and default compiler on a device."""

import json

import pytest
import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

import phisdk
from support.torch_device import allocated, noise

KIB = 1024


def profiled(device, **options):
    x = noise(16, 16).to(device)
    allocated("sim:1")
    with profile(**options) as recorded:
        y = torch.mm(x, x).relu()
        scratch = torch.empty(KIB, device=device)
        y.cpu()
        del scratch
    return recorded


@pytest.mark.parametrize(
    "options",
    [{}, {"activities": [ProfilerActivity.CPU, ProfilerActivity.PrivateUse1], "with_stack": True}],
    ids=["default", "listed"],
)
def test_the_profiler_gives_each_op_its_kernels_and_memory(second_device, options):
    recorded = profiled(second_device, profile_memory=True, **options)
    on_device = [e for e in recorded.events() if e.device_type is DeviceType.PrivateUse1]
    assert [(e.name, e.device_index) for e in on_device] == [
        (name, second_device.index) for name in ("sim::matmul", "sim::relu", "Memcpy sim:1 to cpu")
    ]
    rows = {row.key: row for row in recorded.key_averages()}
    assert rows["aten::mm"].self_device_time_total == rows["sim::matmul"].device_time_total > 0
    taken = [rows[f"aten::{op}"].self_device_memory_usage for op in ("mm", "relu", "empty")]
    assert taken == [KIB, KIB, 4 * KIB]
    assert "Self PHI time total" in recorded.key_averages().table()


def test_released_memory_is_listed_apart_from_the_ops(second_device):
    rows = {row.key: row for row in profiled(second_device, profile_memory=True).key_averages()}
    assert rows["[memory]"].device_memory_usage == -5 * KIB


def test_a_chrome_trace_has_a_track_for_the_device(second_device, tmp_path):
    profiled(second_device, profile_memory=True).export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    kernels = [(e["name"], e["pid"]) for e in events if e.get("cat") == "kernel"]
    assert sorted(kernels) == [(name, str(second_device)) for name in ("sim::matmul", "sim::relu")]
    changes = [e["args"] for e in events if e["name"] == "[memory]" and e["args"]["Device Type"]]
    assert sum(change["Bytes"] for change in changes) == KIB


def test_a_profile_of_the_cpu_alone_leaves_the_device_out(second_device):
    recorded = profiled(second_device, activities=[ProfilerActivity.CPU])
    assert {event.device_type for event in recorded.events()} == {DeviceType.CPU}


def test_a_scheduled_profile_records_only_its_active_steps(device):
    x, counts = noise(4).to(device), []

    def count(recorded):
        counts.append(sum(event.name == "sim::relu" for event in recorded.events()))

    schedule = torch.profiler.schedule(wait=1, warmup=1, active=2, repeat=2)
    with profile(schedule=schedule, on_trace_ready=count, profile_memory=True) as recorded:
        for _ in range(8):
            x.relu()
            recorded.step()
    assert counts == [2, 2]


def test_device_properties(device):
    properties = torch.phi.get_device_properties(device)
    assert properties.total_memory == phisdk.get_device("sim").capacity
    assert properties.name == torch.phi.get_device_name(device)


@pytest.mark.parametrize("api", ["phi", "accelerator"])
def test_memory_stats_count_blocks_bytes_and_failures(device, api):
    api = getattr(torch, api)
    allocated("sim")
    api.empty_cache()
    api.reset_peak_memory_stats(device)
    api.reset_accumulated_memory_stats(device)
    before = api.memory_stats(device)
    kept, dropped = (torch.empty(250, device=device) for _ in range(2))
    del dropped
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 40, device=device)
    change = {name: value - before[name] for name, value in api.memory_stats(device).items()}
    units = {"allocation": 1, "segment": 1, "requested_bytes": kept.nbytes, "allocated_bytes": KIB}
    for kind, unit in units.items():
        figures = [change[f"{kind}.all.{n}"] for n in ("current", "peak", "allocated", "freed")]
        assert figures == [unit, 2 * unit, 2 * unit, unit], kind
    counters = ("num_alloc_retries", "num_ooms", "num_device_alloc", "num_device_free")
    assert [change[name] for name in counters] == [1, 1, 2, 1]
    summary = torch.phi.memory_summary(device)
    assert f"{torch.phi.max_memory_allocated(device):,}" in summary and "errors: 1" in summary


def test_opcheck_passes_a_sound_op_and_finds_a_missing_autograd_kernel(device):
    @torch.library.custom_op("phisdk_test::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    double.register_fake(torch.empty_like)
    double.register_autograd(lambda context, gradient: 2 * gradient)
    x = noise(3).to(device).requires_grad_()
    assert set(torch.library.opcheck(double, (x,)).values()) == {"SUCCESS"}

    library = torch.library.Library("phisdk_test", "FRAGMENT")
    library.define("unsound(Tensor x) -> Tensor")
    library.impl("unsound", torch.sin, "PrivateUse1")
    with pytest.raises(Exception, match="has no autograd kernel"):
        torch.library.opcheck(
            torch.ops.phisdk_test.unsound.default, (x,), test_utils="test_autograd_registration"
        )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mode": "reduce-overhead"},
        {"mode": "max-autotune"},
        {"options": {"epilogue_fusion": True}, "dynamic": True, "fullgraph": True},
    ],
    ids=str,
)
def test_plain_compile_fuses_forward_and_backward(device, options):
    def function(x):
        return (x.sin() * 2 + 1).tanh()

    torch.compiler.reset()
    x, on_cpu = noise(5, 3).to(device).requires_grad_(), noise(5, 3).requires_grad_()
    compiled = torch.compile(function, **options)
    compiled(x).sum().backward()
    function(on_cpu).sum().backward()
    torch.testing.assert_close(x.grad.cpu(), on_cpu.grad)
    with phisdk.trace() as trace:
        made = compiled(x)
    torch.testing.assert_close(made.cpu(), function(on_cpu))
    assert trace.launches == {"fused": 1}


def test_plain_compile_leaves_cpu_graphs_to_inductor(device, monkeypatch):
    compiled = []

    def inductor(module, examples, **options):
        compiled.append(examples[0].device)
        return module.forward

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", inductor)
    torch.compiler.reset()
    torch.compile(lambda x: x + 1)(noise(3))
    made = torch.compile(lambda x: x.to(device) + 1)(noise(3))
    assert compiled == [torch.device("cpu")] and torch.equal(made.cpu(), noise(3) + 1)
