import concurrent.futures

import pytest

pytest.importorskip("triton")

import torch
import triton
import triton.language as tl

from phisdk_kernels import (
    H100,
    INTERPRETER,
    Buffer,
    Call,
    Plan,
    Scalar,
    Spec,
    functional,
    inspect_plan,
    jit_source,
    machine_for,
    plan_softmax,
    precompile,
    stand_in,
)
from support.kernel_checks import assert_close, exact, fenced

SOURCE = """
@triton.jit
def apply(out, a, b, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, y = tl.load(a + i, i < n, other=0.0), tl.load(b + i, i < n, other=0.0)
    tl.store(out + i, {}, i < n)
"""


def evaluate(expression, x, y, dtype):
    out = torch.empty_like(x, dtype=dtype)
    buffers = [Buffer(t.dtype) for t in (out, x, y)]
    call = Call(jit_source(SOURCE.format(expression), "apply"), 1, *buffers, len(x), 4096)
    Plan(INTERPRETER, buffers, [call]).run(out, x, y)
    return out


@triton.jit
def scale(out, x, factor, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n, other=0.0) * factor, i < n)


def plan_scale(machine, n=1024, **options):
    parameters = Buffer(torch.float32), Buffer(torch.float32), Scalar(torch.float32)
    return Plan(machine, parameters, [Call(scale, 1, *parameters, n, 1024, **options)])


@pytest.mark.parametrize(
    ("expression", "reference"),
    [
        ("x + y", torch.add),
        ("x * y", torch.mul),
        ("-x", lambda x, y: -x),
        ("x < y", torch.lt),
        ("tl.abs(x) - 0.5", lambda x, y: x.abs() - 0.5),
        ("tl.maximum(x, y)", torch.maximum),
        ("tl.where(x > 0, x, y)", lambda x, y: torch.where(x > 0, x, y)),
        ("x.to(tl.int32)", lambda x, y: x.int()),
        ("x.to(tl.int1)", lambda x, y: x.bool()),
        ("libdevice.tanh(x.to(tl.float32))", lambda x, y: x.float().tanh()),
    ],
)
def test_interpreted_bfloat16_is_exact(expression, reference):
    x, y = (4 * torch.randn(2, 4000)).bfloat16()
    expected = reference(x, y)
    assert torch.equal(evaluate(expression, x, y, expected.dtype), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_interpreted_conversions_are_exact(dtype):
    x = torch.randn(4000) * 2.0 ** torch.randint(-12, 6, (4000,))
    narrow = x.to(dtype)
    assert torch.equal(evaluate("x", x, x, dtype).float(), narrow.float())
    assert torch.equal(evaluate("x.to(tl.float32)", narrow, narrow, x.dtype), narrow.float())


def test_threads_interpret_and_compile_together():
    inputs = [fenced(3, 10 + i) for i in range(12)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = pool.map(functional.softmax, inputs)
        assert inspect_plan(plan_scale(H100, num_warps=2))[0].wide_loads
    for x, result in zip(inputs, results, strict=True):
        assert_close(result, exact(x).softmax(-1))


def test_a_failed_launch_leaves_triton_usable():
    x = torch.ones(4)
    with pytest.raises(NameError, match="missing"):
        evaluate("missing", x, x, x.dtype)
    assert inspect_plan(plan_scale(H100, num_warps=1))[0].wide_stores


def test_stand_in_sees_addresses_stream_and_alignment():
    out, x = torch.zeros(1024), torch.arange(1025.0)
    with stand_in(execute=True) as machine:
        plan = plan_scale(machine)
        precompile([plan])
        machine.driver.stream = 7
        plan.run(out, x, 2.0)
        assert torch.equal(out, 2 * x[:-1])
        plan.run(out.data_ptr(), x[1:].data_ptr(), 3.0)
        assert torch.equal(out, 3 * x[1:])
    aligned, unaligned = machine.driver.launches
    assert aligned.arguments == (out.data_ptr(), x.data_ptr(), 2.0, 1024, 1024)
    assert aligned.stream == 7
    assert aligned.divisors == {(0,): 16, (1,): 16, (3,): 16}
    assert unaligned.divisors == {(0,): 16, (3,): 16}


def test_launches_on_the_plans_device_and_switches_back():
    x = torch.ones(1024)
    with stand_in() as machine:
        machine.driver.device = 1
        plan_scale(machine).run(x, x, 1.0)
    assert (machine.driver.launches[0].device, machine.driver.device) == (0, 1)


def test_addresses_past_two_to_the_31(device):
    """Only the pages that are touched take memory on the host."""
    memory = torch.empty(2**31 + 64, dtype=torch.float16, device=device)
    for strides in [(2**30 + 8, 1), (1, 2**30 + 8)]:
        x = memory.as_strided((3, 3), strides).copy_(torch.randn(3, 3))
        assert_close(functional.softmax(x), exact(x).softmax(-1))
        assert_close(functional.matmul(x, x), exact(x) @ exact(x))


def test_mistakes_are_refused():
    x = torch.ones(1024)
    with pytest.raises(ValueError, match=r"expected a torch\.float32"):
        plan_scale(INTERPRETER).run(x, x.half(), 1.0)
    with pytest.raises(RuntimeError, match="only a description"):
        plan_scale(H100).run(x, x, 1.0)
    with pytest.raises(TypeError, match="num_wraps"):
        plan_scale(H100, num_wraps=4)
    with pytest.raises(ValueError, match="grid"):
        Call(scale, (1, 70_000))
    with pytest.raises(ValueError, match="meta"):
        machine_for("meta")


def test_plans_are_made_once():
    spec = Spec.dense((4, 8), torch.float32)
    assert plan_softmax(H100, spec, spec) is plan_softmax(H100, spec, spec)
