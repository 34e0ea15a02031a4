"""What the device cannot do raises, and PyTorch on the CPU stays as it was."""

import pytest
import torch

from support.torch_device import assert_like_cpu, each, noise, run_python

pytestmark = pytest.mark.usefixtures("with_fallback")


@each(
    "call",
    sparse=lambda x: x.to_sparse(),
    sparse_upload=lambda x: x.cpu().to_sparse().to(x.device),
    quantized=lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
    nested=lambda x: torch.nested.as_nested_tensor(x[None]),
    packed_bits=lambda x: x.new_empty(2, dtype=torch.bits8),
    cuda_only=lambda x: torch._fused_dropout(x, 0.5),
    shared=lambda x: x.share_memory_(),
    bare_address=lambda x: torch.from_dlpack(torch.to_dlpack(x)) + 1,
    storage_slice=lambda x: x.untyped_storage()[1:3].cpu(),
    storage_growth=lambda x: x.untyped_storage().resize_(100),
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
