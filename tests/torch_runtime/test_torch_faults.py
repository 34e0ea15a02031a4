"""What holds through PyTorch when the device fails, or the program is interrupted or forks."""

import gc
import itertools
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import phisdk
import phisdk.torch
from phisdk import errors
from phisdk_sim import SimDevice, kernels
from support.torch_device import each, noise, run_python

_NUMBERS = itertools.count()


@pytest.fixture
def flaky(device, register):
    """A simulator of the test's own, which it may lose."""
    name = f"flaky{next(_NUMBERS)}"
    register(phisdk.Backend(name, SimDevice, api=1, load=kernels.mirror_cpu))
    return name


def training_step(device):
    """From the same weights on the host each time, to the new weights on the host."""
    weight, bias = (nn.Parameter(noise(*shape).to(device)) for shape in [(3, 4), (3,)])
    optimizer = torch.optim.SGD([weight, bias], 0.1, 0.9)
    hidden = F.layer_norm(F.linear(noise(2, 4, seed=1).to(device), weight, bias).tanh(), (3,))
    loss = F.cross_entropy(hidden, torch.tensor([0, 2]).to(device)) + bias.erfc().lgamma().sum()
    loss.backward()
    optimizer.step()
    return [tensor.detach().cpu() for tensor in (loss, weight, bias)]


@pytest.mark.parametrize(
    ("kind", "times", "error"),
    [
        ("alloc", 1, None),
        ("alloc", 2, torch.OutOfMemoryError),
        ("copy", 1, errors.DeviceError),
        ("launch", 1, errors.KernelError),
        ("late", 1, errors.KernelError),
    ],
)
def test_a_fault_at_each_point_of_a_training_step(flaky, with_fallback, kind, times, error):
    device, hardware = phisdk.torch.device(flaky), phisdk.get_device(flaky)
    expected = training_step("cpu")
    gc.freeze()  # Each failed allocation collects garbage, which is slow with torch loaded.
    gc.disable()  # Memory must come back as soon as the error is dropped.
    try:
        for point in itertools.count():
            with hardware.inject(kind, after=point, times=times) as fault:
                try:
                    torch.testing.assert_close(training_step(device), expected)
                    assert not (error and fault.fired), f"fault {point} went unreported"
                except phisdk.PhiError as raised:
                    assert error and isinstance(raised, error)
                    assert f"{flaky}:0" in str(raised)
            assert phisdk.memory_stats(flaky).allocated == 0, f"fault {point} leaked"
            torch.testing.assert_close(training_step(device), expected)
            if not fault.fired:
                break
    finally:
        gc.enable()
        gc.unfreeze()
    assert point > 5


@each(
    "call",
    factory=lambda x: x.new_empty(200_000),
    op=lambda x: x + 1,
    upload=lambda x: torch.ones(200_000).to(x.device),
    fallback=lambda x: x.lgamma(),
    resize=lambda x: x.resize_(200_000),
    storage=lambda x: x.untyped_storage().resize_(600_000),
    backward=lambda x: x.requires_grad_()[:1].sum().backward(),
)
def test_out_of_memory_is_pytorchs_error(flaky, with_fallback, call):
    phisdk.get_device(flaky).capacity = 1 << 20
    x = torch.ones(150_000, device=phisdk.torch.device(flaky))
    with pytest.raises(torch.OutOfMemoryError, match=r"00,000 bytes.*in use.*1,048,576") as raised:
        call(x)
    assert isinstance(raised.value, errors.OutOfMemoryError)
    assert x.sum().item() == 150_000


@pytest.mark.parametrize("kind", ["alloc", "copy", "launch"])
def test_a_failure_before_the_kernel_leaves_in_place_arguments_alone(flaky, kind):
    x = torch.ones(3, device=phisdk.torch.device(flaky))
    with phisdk.get_device(flaky).inject(kind, times=2), pytest.raises(RuntimeError, match=flaky):
        x.add_(torch.tensor(1.0))
    assert x.tolist() == [1, 1, 1]


def test_a_lost_device_fails_fast_and_leaves_the_others_working(flaky, device):
    x = torch.ones(3, device=phisdk.torch.device(flaky))
    with phisdk.get_device(flaky).inject("lost"), pytest.raises(errors.DeviceLostError):
        x.neg()
    for use in (x.cpu, x.neg, x.neg_, lambda: x.to(device)):
        with pytest.raises(errors.DeviceLostError, match=f"{flaky}:0 is lost"):
            use()
    torch.phi.empty_cache()
    assert torch.ones(3, device=device).sum().item() == 3


@each("error", error=ValueError, interrupt=KeyboardInterrupt)
@each(
    "attach",
    tensor=lambda y, fail: y.register_hook(fail),
    node=lambda y, fail: y.grad_fn.register_hook(fail),
    leaf=lambda y, fail: y.grad_fn.next_functions[0][0].register_prehook(fail),
)
def test_an_exception_in_a_backward_hook_reaches_the_caller(second_device, attach, error):
    def fail(*gradients):
        raise error("from the hook")

    x = torch.ones(2, device=second_device, requires_grad=True)
    attach(y := x * 2, fail)
    with pytest.raises(error, match="from the hook"):
        y.sum().backward()
    x = torch.ones(2, device=second_device, requires_grad=True)
    assert torch.autograd.grad((x * 3).sum(), x)[0].tolist() == [3, 3]


def test_threads_train_side_by_side(device, second_device):
    def work(index):
        with phisdk.config(fallback="allow"), phisdk.trace() as trace:
            results = [training_step((device, second_device)[index % 2]) for _ in range(5)]
        return results, trace.launches.total()

    interval, expected = sys.getswitchinterval(), training_step("cpu")
    alone = work(0)[1]
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            outcomes = list(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)
    torch.testing.assert_close([results for results, _ in outcomes], [[expected] * 5] * 8)
    assert [launches for _, launches in outcomes] == [alone] * 8


def test_threads_write_to_views_of_one_tensor(device):
    table = torch.zeros(8, 8, device=device)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: [table[:, i].add_(i) for _ in range(200)], range(8)))
    assert table.tolist() == [list(range(0, 1600, 200))] * 8


def test_a_tensor_dies_with_its_last_reference(device):
    x = torch.ones(3, device=device)
    memory = weakref.ref(phisdk.torch.unwrap(x).storage)
    view = (x + 1, x[1:].add_(1))[1]
    del x
    assert memory()
    del view
    assert not memory()


def test_ctrl_c_fork_and_exit():
    program = """
        import os, signal, sys, torch, phisdk, phisdk.torch
        from phisdk_sim import SimDevice, kernels

        class Driver(SimDevice):
            survives_fork = False

        phisdk.register_backend(phisdk.Backend("driver", Driver, api=1, load=kernels.mirror_cpu))
        x, y, z = (torch.ones(3, device=phisdk.torch.device(p)) for p in ("cpu", "driver", "sim"))

        def gradient(x):
            with torch.enable_grad():
                return torch.autograd.grad((x.requires_grad_().view(3) * x).sum(), x)[0].tolist()

        gradient(x)
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGINT))
        for delay in range(100, 700):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay / 1e6)
                for _ in range(2000):
                    gradient(x)
                print("an interrupt was lost")
            except KeyboardInterrupt:
                assert gradient(x) == [2, 2, 2]

        if not (child := os.fork()):
            torch.manual_seed(1)
            try:
                y + 1
            except phisdk.PhiError as error:
                print(gradient(z), error, flush=True)
            os._exit(0)
        os.waitpid(child, 0)
        queued = [z * 2, y.long() // 0]
        queued.append(queued)
    """
    assert run_python(program).startswith("[2.0, 2.0, 2.0] driver:0 is lost: it was opened before")


def test_ctrl_c_during_training_is_never_swallowed_and_leaks_nothing():
    program = """
        import gc, signal, torch, phisdk, phisdk.torch

        device = phisdk.torch.device("sim")
        layers = torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Dropout(), torch.nn.LayerNorm(4)
        model, x = torch.nn.Sequential(*layers).to(device), torch.ones(2, 4, device=device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step():
            with torch.enable_grad():
                optimizer.zero_grad()
                model(x).sum().backward()
                optimizer.step()

        def allocated():
            step()
            phisdk.synchronize("sim")
            gc.collect()
            return phisdk.memory_stats("sim").allocated

        before = allocated()
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGINT))
        for delay in range(100, 2000, 2):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay / 1e6)
                for _ in range(200):
                    step()
                print("an interrupt was lost")
            except KeyboardInterrupt:
                pass
        print("leaked", allocated() - before)
    """
    assert run_python(program) == "leaked 0\n"
