"""PyTorch's decompositions, traced and fused in eager mode."""

import pytest

torch = pytest.importorskip("torch")

import phisdk
import phisdk.torch
from phisdk.torch import composites
from support.torch_device import assert_like_cpu, each, noise

F, aten = torch.nn.functional, torch.ops.aten


@pytest.fixture
def sim():
    return phisdk.torch.device("sim")


@pytest.fixture
def traces(monkeypatch):
    """Grows by one with each trace."""
    made, record = [], composites._record
    monkeypatch.setattr(composites, "_record", lambda *args: made.append(1) or record(*args))
    return made


CALLS = each(
    "call",
    hardswish=lambda x, y: F.hardswish(x),
    in_place=lambda x, y: F.mish(x, inplace=True),
    out=lambda x, y: torch.logaddexp(x, x, out=y),
    glu_backward=lambda x, y: aten.glu_backward(y[:, :3], x, 1),
    gelu_backward=lambda x, y: aten.gelu_backward(y, x, approximate="tanh"),
    log_sigmoid=lambda x, y: F.logsigmoid(x),
    log_sigmoid_backward=lambda x, y: aten.log_sigmoid_backward(y, x, y),
    loss=lambda x, y: F.smooth_l1_loss(x, y, beta=0.5),
)


@CALLS
def test_the_values_are_the_cpus(call, device):
    assert_like_cpu(lambda on: call(noise(4, 6).to(on) * 3, noise(4, 6).abs().to(on)), device)


@CALLS
def test_a_warm_call_is_one_launch_and_no_trace(call, sim, traces):
    x, y = noise(4, 6).to(sim), noise(4, 6).to(sim)
    for _ in range(2):
        traces.clear()
        with phisdk.trace() as trace:
            call(x, y)
    assert (trace.launches.total(), traces) == (1, [])


def test_changing_scalars_are_traced_a_bounded_number_of_times(sim, traces):
    def program(on):
        x = noise(3, 7).to(on)
        floats = [aten.leaky_relu_backward(x, x, step / 40, False) for step in range(40)]
        return floats, [F.threshold(x, step / 40, -step / 4) for step in range(40)]

    assert_like_cpu(program, sim)
    assert len(traces) <= 2 * (composites.MAX_TRACES + 1)
    traces.clear()
    assert_like_cpu(lambda on: [noise(3, 7).to(on).roll(step, 1) for step in range(40)], sim)
    assert len(traces) <= composites.MAX_TRACES


def test_changing_scalars_are_still_checked(sim):
    x = noise(2, 9).to(sim)
    for step in range(1, 2 * composites.MAX_TRACES):
        aten.leaky_relu_backward(x, x, step / 7, True)
        F.threshold(x, 0.0, step / 7)
    with pytest.raises(RuntimeError, match="negative slope"):
        aten.leaky_relu_backward(x, x, -0.5, True)
    with pytest.raises(RuntimeError, match="overflow"):
        F.threshold(x, 0.0, 1e39)


def test_scalars_that_compare_equal_are_told_apart(sim):
    def program(on):
        x = noise(5).to(on)
        return [F.threshold(x, 9.0, zero).signbit() for zero in (0.0, -0.0)]

    assert_like_cpu(program, sim)


def test_an_output_may_be_an_input_but_not_overlap_one(sim):
    def program(on):
        x, y = noise(6).to(on), noise(6).abs().to(on)
        return torch.xlogy(x, y, out=y), x.xlogy_(x)

    assert_like_cpu(program, sim)
    x = noise(6).to(sim)
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].xlogy_(x[:-1])


def test_autocast_does_not_reach_inside_a_decomposition(sim):
    x = noise(3, 4).to(sim, torch.bfloat16)
    with torch.autocast("phi", torch.bfloat16):
        assert torch.special.entr(x).dtype is F.mish(x).dtype is torch.bfloat16


def test_a_registered_kernel_outranks_the_decomposition(register):
    from phisdk_sim import SimDevice, kernels

    backend, ran = phisdk.Backend("own_kernels", SimDevice, api=1), []
    kernels.mirror_cpu(backend)
    backend.kernel(phisdk.ops.silu)(lambda ctx, out, x: ran.append("silu"))
    register(backend)
    F.silu(noise(3).to(phisdk.torch.device("own_kernels")))
    assert ran == ["silu"]


def test_the_primitives_run_a_composite(primitives):
    with phisdk.config(fallback="error"):
        device = phisdk.torch.device(primitives)
        assert_like_cpu(lambda on: F.hardswish(noise(9).to(on) * 3), device)
