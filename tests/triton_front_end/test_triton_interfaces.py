"""The ways in which programs launch Triton kernels, and what happens when one cannot run."""

import inspect
import os
import signal

import pytest

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")

import triton.language as tl

import phisdk
import phisdk.torch
from phisdk import errors
from support.installing import ROOT, python
from support.plain_c import plain_c


@triton.jit
def scale(out, x, factor, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) * factor, i < n)


def scaled(x, kernel=scale, **options):
    out = torch.empty_like(x)
    kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](out, x, 2.5, x.numel(), **options)
    return out


X = torch.arange(301.0)


def line_of(kernel, text):
    lines, first = inspect.getsourcelines(kernel.fn)
    return (
        f"{os.path.basename(__file__)}:{first + next(i for i, x in enumerate(lines) if text in x)}"
    )


def test_the_trace_names_the_kernel(device):
    with phisdk.trace() as trace:
        out = scaled(X.to(device)[1:], BLOCK=64)
    assert trace.launches == {"scale": 1} and not trace.fallbacks
    assert torch.equal(out.cpu(), X[1:] * 2.5)


def test_plain_cpu_tensors_run_in_place(cc):
    assert torch.equal(scaled(X, BLOCK=64), X * 2.5)
    with pytest.raises(ValueError, match="tensors on cc:0 and the CPU"):
        scale[(1,)](X.to(cc), X, 1.0, 8, 8)


def test_autotune_and_heuristics(device):
    configs = [triton.Config({"BLOCK": block}, num_warps=8) for block in (32, 128)]
    tuned = triton.autotune(configs, key=["n"], restore_value=["out"])(scale)
    guessed = triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["n"])})(scale)
    for kernel in (tuned, guessed):
        assert torch.equal(scaled(X.to(device), kernel).cpu(), X * 2.5)
    assert tuned.best_config in configs


@torch.library.triton_op("phisdk_tests::scaled", mutates_args=())
def scaled_op(x: torch.Tensor) -> torch.Tensor:
    return scaled(x, torch.library.wrap_triton(scale), BLOCK=64)


scaled_op.register_autograd(lambda ctx, grad: scaled_op(grad))
_TUNED = triton.autotune([triton.Config({"BLOCK": n}) for n in (32, 64)], key=["n"])(scale)


@pytest.mark.parametrize(
    "call",
    [lambda x: scaled(x, BLOCK=64), lambda x: scaled(x, _TUNED), scaled_op],
    ids=["bare", "autotuned", "triton_op"],
)
def test_inside_one_compiled_graph(cc, call):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: call(x + 1).sin(), backend="phisdk", fullgraph=True)
    with phisdk.config(fallback="error"):
        for x in (X, X[:77], X[:200]):
            torch.testing.assert_close(compiled(x.to(cc)).cpu(), ((x + 1) * 2.5).sin())


@pytest.mark.parametrize("compiled", [False, True])
def test_a_triton_op_has_gradients(device, compiled):
    torch.compiler.reset()
    function = torch.compile(scaled_op, backend="phisdk", fullgraph=True) if compiled else scaled_op
    x = X.to(device).requires_grad_()
    function(x).square().sum().backward()
    assert torch.equal(x.grad.cpu(), X * 12.5)


def test_a_device_with_no_compiler_falls_back(cc):
    x = X.to(phisdk.torch.device("sim"))
    with phisdk.config(fallback="allow"), phisdk.trace() as trace:
        scale[(1,)](x[100:], x, 2.0, 50, 64)
    assert trace.fallbacks == {"scale": 1}
    assert torch.equal(x.cpu(), torch.cat([X[:100], X[:50] * 2, X[150:]]))
    with phisdk.config(fallback="error"), pytest.raises(errors.FallbackError, match="scale"):
        scaled(x, BLOCK=64)


def test_a_device_with_its_own_triton_runs_it_there(cc):
    with phisdk.config(fallback="error"):
        out = scaled(X.to(phisdk.torch.device("gpu_interp"))[1:], BLOCK=64)
    assert torch.equal(out.cpu(), X[1:] * 2.5)


@triton.jit
def count(total, N: tl.constexpr):
    tl.atomic_add(total + tl.arange(0, N) % 2, 1)


def test_a_dialect_without_atomics_takes_turns(cc, register):
    register(plain_c("plainest"))
    total = torch.zeros(2, dtype=torch.int32).to(phisdk.torch.device("plainest"))
    count[(5, 3)](total, 8)
    assert total.tolist() == [60, 60]


@triton.jit
def with_assembly(x):
    value = tl.load(x)
    tl.store(x, tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], tl.int32, True, 1))


@triton.jit
def through_a_table(table):
    tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 7.0)


def test_what_cannot_run_names_its_line(cc):
    with pytest.raises(errors.NoKernelError, match=line_of(with_assembly, "inline_asm")):
        with_assembly[(1,)](torch.zeros(1, dtype=torch.int32).to(cc))
    x = torch.zeros(1)
    with pytest.raises(errors.NoKernelError, match=line_of(through_a_table, "pointer_type")):
        through_a_table[(1,)](torch.tensor([x.to(cc).data_ptr()]).to(cc))
    through_a_table[(1,)](torch.tensor([x.data_ptr()]))
    assert x == 7


@triton.jit(debug=True)
def guarded(out, index):
    at = tl.load(index + tl.arange(0, 4))
    tl.device_assert(at < 4, 'an "index" is */ %s too large')
    tl.store(out + at, 1.0)


def test_an_assertion_stops_the_program_and_raises_at_the_next_wait(device):
    out = torch.zeros(4).to(device)
    with pytest.raises(errors.KernelError, match=line_of(guarded, "device_assert") + ".*%s too"):
        guarded[(1,)](out, torch.tensor([0, 1, 2, 2**40]).to(device))
        out.cpu()
    assert not out.any()


@triton.jit
def talk(x):
    tl.device_print('100% "done"\\', tl.load(x + tl.arange(0, 2)))


def test_printed_text_stays_text(cc, capfd):
    import ctypes

    talk[(1,)](torch.tensor([5, -6]).to(cc))
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out.splitlines() == [
        'pid (0, 0, 0) idx (0) 100% "done"\\: 5',
        'pid (0, 0, 0) idx (1) 100% "done"\\: -6',
    ]


def test_threads_follow_pytorch_and_survive_a_fork(cc):
    x, threads = torch.arange(2.0**20), torch.get_num_threads()
    moved, expected = x.to(cc), (x * 2.5).numpy()
    torch.set_num_threads(3)
    try:
        assert phisdk.get_device("cc").threads() == 3
        scaled(moved, BLOCK=1024)
        if not (child := os.fork()):
            signal.alarm(20)
            before = len(os.listdir("/proc/self/task"))
            is_right = (phisdk.torch.unwrap(scaled(moved, BLOCK=1024)).numpy() == expected).all()
            os._exit(0 if is_right and len(os.listdir("/proc/self/task")) == before + 2 else 1)
        assert os.waitpid(child, 0)[1] == 0
    finally:
        torch.set_num_threads(threads)


_WITHOUT_A_COMPILER = """
import phisdk.torch, runpy, torch
try:
    phisdk.get_device("cc")
except phisdk.errors.UnavailableError as error:
    print(error)
softmax, x = runpy.run_path({!r})["softmax"], torch.randn(3, 5)
torch.testing.assert_close(softmax(x.to(phisdk.torch.device("sim"))).cpu(), x.softmax(1))
"""


def test_without_a_c_compiler_the_fallback_is_interpreted(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    done = python("-c", _WITHOUT_A_COMPILER.format(str(ROOT / "examples" / "user_kernels.py")))
    assert done.returncode == 0, done.stderr
    assert "no-such-compiler" in done.stdout and "apt-get install gcc" in done.stdout


_BESIDE_A_GPU = """
import phisdk.torch, phisdk_kernels, runpy, torch
softmax, x = runpy.run_path({!r})["softmax"], torch.randn(3, 5)
with phisdk_kernels.stand_in() as gpu:
    device = phisdk.torch.device("cc")
    torch.testing.assert_close(softmax(x.to(device)).cpu(), x.softmax(1))
    assert not gpu.driver.launches
    softmax(x)
    assert [launch.name for launch in gpu.driver.launches] == ["softmax_kernel"]
"""


def test_another_driver_keeps_its_own_launches(cc):
    done = python("-c", _BESIDE_A_GPU.format(str(ROOT / "examples" / "user_kernels.py")))
    assert done.returncode == 0, done.stderr
