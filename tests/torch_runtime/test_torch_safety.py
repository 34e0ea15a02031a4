"""What the device cannot do raises, and PyTorch on the CPU stays as it was."""

import textwrap

import pytest
import torch

from support.torch_device import assert_like_cpu, each, noise, run_python

pytestmark = pytest.mark.usefixtures("with_fallback")


@each(
    "call",
    compressed_sparse=lambda x: x.to_sparse_csr(),
    compressed_sparse_upload=lambda x: x.cpu().to_sparse_csr().to(x.device).cpu(),
    quantized=lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
    nested=lambda x: torch.nested.as_nested_tensor(x[None]),
    packed_bits=lambda x: x.new_empty(2, dtype=torch.bits8),
    cuda_only=lambda x: torch._fused_dropout(x, 0.5),
    shared=lambda x: x.share_memory_(),
    bare_address=lambda x: torch.from_dlpack(torch.to_dlpack(x)) + 1,
    storage_slice=lambda x: x.untyped_storage()[1:3].cpu(),
    negative_storage=lambda x: x.untyped_storage().resize_(-1),
    foreign_storage=lambda x: x.set_(torch.ones(3).untyped_storage()),
    out_of_bounds=lambda x: x.as_strided((100,), (1,)),
    negative_size=lambda x: x.resize_(-1),
    huge=lambda x: x.new_empty(2**40, 2**40),
    rank=lambda x: x.new_empty([1] * 70),
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_cannot_be_done_raises(device, call):
    x = torch.ones(2, 3, device=device)
    with pytest.raises(RuntimeError):
        call(x)
    assert x.sum().item() == 6


@each(
    "call",
    fft=lambda x: torch.fft.irfft(torch.fft.rfft(x).conj()),
    negated=lambda x: (torch._neg_view(x).clone(), torch._neg_view(x).add_(1), x),
    conjugated=lambda x: torch.complex(x, x).conj().to(torch.complex128),
    zero_tensor=lambda x: x.copy_(torch._efficientzerotensor(x.shape, device=x.device)),
    host_pointer=lambda x: torch.choose_qparams_optimized(x.flatten(), 6, 4, 0.1, 4),
    shape_tensor=lambda x: torch._reshape_from_tensor(x, x.new_tensor([3, 2]).long()),
    legacy_sampler=lambda x: torch._grid_sampler_2d_cpu_fallback(
        x[None, None], x.view(1, 1, 3, 2), 0, 0, False
    ),
    jagged=lambda x: (torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged) * 2).unbind(),
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_unusual_tensors_and_kernels(device, call):
    assert_like_cpu(lambda device: call(noise(2, 3).to(device)), device)


def test_importing_and_registering_leave_the_cpu_alone():
    run_python("""
        import copy, sys, torch

        def kernels():
            return {key: set(torch._C._dispatch_get_registrations_for_dispatch_key(key))
                    for key in ("PrivateUse1", "AutogradCPU", "AutocastCPU", "BackendSelect")}

        def outcome():
            torch.manual_seed(0)
            model = copy.deepcopy(torch.nn.Linear(3, 3))
            x = torch.rand(3, generator=torch.Generator().manual_seed(1))
            torch.nn.functional.dropout(model(x)).sum().backward()
            return model.bias.grad.tolist(), torch.rand(2).tolist(), len(torch.UntypedStorage(2))

        expected, before, generator = outcome(), kernels(), torch.Generator
        import phisdk.torch
        assert (kernels(), torch.Generator, hasattr(torch, "phi")) == (before, generator, False)
        assert torch.accelerator.current_accelerator() != torch.device("privateuseone")

        state = torch.get_rng_state()
        phisdk.torch.device("sim")
        assert torch.equal(torch.get_rng_state(), state) and outcome() == expected
        assert kernels() | {"PrivateUse1": before["PrivateUse1"]} == before
        getattr(torch.accelerator, "empty_host_cache", int)()
    """)


def test_cpu_code_that_names_what_is_adapted_runs_as_before(tmp_path):
    program = """
        import pickle, warnings, torch, phisdk.torch
        from typing import Optional

        warnings.simplefilter("ignore")
        x, classes = torch.ones(2), (torch.Generator, torch.Stream, torch.Event)

        def makes_a_generator(x):
            generator = torch.Generator()
            generator.manual_seed(1)
            return x + torch.rand(2, generator=generator)

        def takes_a_generator(x, generator: Optional[torch.Generator]):
            return x + torch.rand(2, generator=generator)

        class Recording(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                self.names.append(function.__name__)
                return function(*args, **(kwargs or {}))

        def outcome(first, second):
            with Recording() as mode:
                mode.names = []
                x.new(2), x.new_tensor([1])
            traced = torch.compile(
                lambda x: torch.Tensor.new_tensor(x, [2]) + x, backend="eager", fullgraph=True
            )
            made = [
                torch.jit.script(first)(x),
                torch.jit.script(second)(x, torch.Generator().manual_seed(1)),
                traced(x),
                pickle.loads(pickle.dumps(torch.Tensor.new_tensor))(x, [3]),
            ]
            if not torch.cuda.is_available():
                made.append(torch.nn.DataParallel(torch.nn.Tanh())(x))
            torch.compiler.reset()
            kinds = [type(kind("cpu")) for kind in (torch.Generator, torch.Stream, torch.Event)]
            return [(str(each.device), each.tolist()) for each in made], mode.names, kinds

        def twin(function):
            # TorchScript keeps what it has compiled, by function.
            made = type(function)(function.__code__, globals())
            made.__annotations__ = function.__annotations__
            return made

        expected = outcome(twin(makes_a_generator), twin(takes_a_generator))
        phisdk.torch.device("sim")
        assert outcome(makes_a_generator, takes_a_generator) == expected
        assert (torch.Generator, torch.Stream, torch.Event) == classes
    """
    (script := tmp_path / "script.py").write_text(textwrap.dedent(program))
    run_python("import runpy, sys; runpy.run_path(sys.argv[1])", script)


def test_another_vendor_in_the_slot_is_named(monkeypatch):
    from phisdk.torch import registration

    monkeypatch.setattr(torch._C, "_get_privateuse1_backend_name", lambda: "acme")
    with pytest.raises(RuntimeError, match="one slot for an outside device, and 'acme' holds it"):
        registration._register()


def test_a_backward_that_fails_on_cuda_streams_names_the_way_out(device, monkeypatch):
    """PyTorch's assertion is staged by a hook, as it needs a GPU to happen."""

    def fail(gradient):
        raise RuntimeError("opt_ready_stream && opt_parent_stream INTERNAL ASSERT FAILED")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    (x := torch.ones(1, requires_grad=True)).register_hook(fail)
    with pytest.raises(RuntimeError, match=r"phisdk\.torch\.device\('gpu'\)"):
        x.sum().backward()
