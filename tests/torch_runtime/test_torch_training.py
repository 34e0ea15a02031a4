"""Autograd, optimizers and mixed precision."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import phisdk
from support.torch_device import assert_like_cpu, each, noise


def network(device, dtype=torch.float32):
    torch.manual_seed(0)
    layers = nn.Linear(6, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 3)
    return nn.Sequential(*layers).to(device, dtype)


def loss_of(model, step=0):
    weight = model[0].weight
    x = noise(5, 6, seed=step).to(weight.device, weight.dtype)
    return F.cross_entropy(model(x), torch.arange(5, device=weight.device) % 3)


def trained(model, optimizer, steps=range(3)):
    for step in steps:
        optimizer.zero_grad()
        optimizer.step(lambda step=step: (loss := loss_of(model, step)).backward() or loss)
    return list(model.parameters())


OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "AdamW": {"maximize": True},
    "Adagrad": {"lr_decay": 0.1},
}
UNFUSED = ["Adadelta", "Adafactor", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]


@pytest.mark.parametrize(
    ("name", "form"),
    [(name, form) for name in OPTIMIZERS for form in ("plain", "foreach", "fused")]
    + [(name, form) for name in UNFUSED for form in ("plain", "foreach")],
)
def test_optimizers(device, name, form):
    def program(device):
        model = network(device)
        options = {"foreach": False} if form == "plain" else {form: True}
        options |= OPTIMIZERS.get(name, {})
        return trained(model, getattr(torch.optim, name)(model.parameters(), 0.01, **options))

    assert_like_cpu(program, device, atol=2e-5, rtol=1e-4)


def test_an_optimizer_that_searches(device):
    def program(device):
        model = network(device)
        return trained(model, torch.optim.LBFGS(model.parameters(), 0.1, 3), range(1))

    assert_like_cpu(program, device, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("foreach", [None, False, True])
def test_gradient_clipping(device, foreach):
    def program(device):
        loss_of(model := network(device)).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=foreach)
        nn.utils.clip_grad_value_(model.parameters(), 0.01, foreach=foreach)
        return norm, [parameter.grad for parameter in model.parameters()]

    assert_like_cpu(program, device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_models(device, dtype):
    def program(device):
        model = network(device, dtype)
        return trained(model, torch.optim.SGD(model.parameters(), 0.1))

    assert_like_cpu(program, device, atol=2 * torch.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("index", [0, 1])
def test_checkpointing_replays_dropout(device, second_device, index, reentrant):
    def gradient(run):
        torch.manual_seed(1)
        x = noise(64).to((device, second_device)[index]).requires_grad_()
        run(lambda x: F.dropout(x).square(), x).sum().backward()
        return x.grad

    plain = gradient(lambda block, x: block(x))
    assert 0 < plain.count_nonzero() < 64
    assert torch.equal(plain, gradient(lambda *call: checkpoint(*call, use_reentrant=reentrant)))


def test_resuming_is_exact(device):
    model = nn.Sequential(*network(device), nn.Dropout())
    optimizer = torch.optim.AdamW(model.parameters())
    trained(model, optimizer)
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    random_state = torch.phi.get_rng_state(device)
    expected = copy.deepcopy(trained(model, optimizer))
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    torch.phi.set_rng_state(random_state, device)
    assert all(map(torch.equal, trained(model, optimizer), expected))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_follows_the_rules_for_accelerators(device, dtype):
    x = noise(4, 4).to(device)
    narrow, image = x.to(dtype), x[None, None]
    with torch.autocast("phi", dtype):
        lowered = x @ x, F.linear(x, x, x[0]), F.conv2d(image, image), torch.einsum("ij,jk", x, x)
        lowered += F.scaled_dot_product_attention(image, image, image), torch.addmm(x, x, narrow)
        kept = narrow.relu(), narrow + narrow, narrow.sum(dtype=dtype), narrow.atan2(narrow)
        raised = narrow.exp(), narrow.softmax(0), F.layer_norm(narrow, (4,)), narrow.sum()
        raised += F.mse_loss(narrow, x), torch.addcmul(narrow, x, narrow), narrow.norm()
        raised += F.cross_entropy(narrow, torch.arange(4, device=device)), narrow**2
        assert (x.double() @ x.double()).dtype is torch.float64
        assert (x.cpu() @ x.cpu()).dtype is torch.float32
    assert [y.dtype for y in lowered + kept] == [dtype] * 10
    assert [y.dtype for y in raised] == [torch.float32] * 9
    assert torch.equal(lowered[0], narrow @ narrow)


def test_autocast_has_a_rule_for_each_op_that_pytorch_casts_on_accelerators(device):
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    theirs = {
        name for name in registered("AutocastXPU") if "name" not in name.lower()
    }  # Named dimensions
    assert not theirs ^ set(registered("AutocastPrivateUse1"))


def test_autocast_trains_float32_weights(device):
    def program(device):
        model = network(device)
        with torch.autocast(device.type, torch.bfloat16):
            loss = loss_of(model)
        loss.backward()
        return loss, [parameter.grad for parameter in model.parameters()]

    assert_like_cpu(program, device, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("fused", [False, True])
def test_the_gradient_scaler_skips_a_step_that_overflows(device, fused):
    def program(device):
        model = network(device)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=fused)
        scaler, scales = torch.amp.GradScaler(device.type, growth_interval=2), []
        for step, factor in enumerate([1, 1, torch.inf, 1]):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales, list(model.parameters())

    assert_like_cpu(program, device)


@each(
    "make",
    lstm=lambda: nn.LSTM(4, 5, 2, bidirectional=True),
    projected=lambda: nn.LSTM(4, 5, proj_size=3),
    gru=lambda: nn.GRU(4, 5, bias=False),
    rnn=lambda: nn.RNN(4, 5),
    encoder=lambda: nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True),
)
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_sequence_layers(device, make, training):
    def program(device):
        torch.manual_seed(0)
        layer = make().to(device).train(training)
        with torch.set_grad_enabled(training):
            output = layer(noise(3, 2, 4).to(device))
        if training:
            output[0].sin().sum().backward()
        return output, [parameter.grad for parameter in layer.parameters()]

    assert_like_cpu(program, device, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("masks", ["causal", "padding", "causal and padding"])
@pytest.mark.filterwarnings("ignore:.*nested.tensor")
def test_transformer_inference_with_masks(device, masks, norm_first):
    @torch.no_grad()
    def program(device):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(4, 2, 8, 0, "gelu", 0.1, True, norm_first)
        encoder, x = nn.TransformerEncoder(layer, 2).to(device).eval(), noise(2, 3, 4).to(device)
        causal = x.new_ones(3, 3).triu(1).bool() if "causal" in masks else None
        padding = x.new_tensor([[0, 0, 0], [0, 0, 1]]).bool() if "padding" in masks else None
        attention = encoder.layers[0].self_attn
        return encoder(x, causal, padding)[:, :2], attention(x, x, x, padding, True, causal)

    assert_like_cpu(program, device)


@each(
    "options",
    causal={"is_causal": True, "scale": 0.3},
    padded={"attn_mask": torch.tensor([[True, False, True, True]])},
    biased={"attn_mask": noise(2, 1, 3, 4)},
)
@pytest.mark.parametrize("heads", [2, 4])
def test_attention_stores_no_scores_for_backward(device, options, heads):
    saved = set()

    def program(device):
        shapes = (2, heads, 3, 8), (2, 2, 4, 8), (2, 2, 4, 8)
        inputs = [noise(*s, seed=i).to(device).requires_grad_() for i, s in enumerate(shapes)]
        moved = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
        saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved.add(x.shape) or x, lambda x: x
        ):
            out = F.scaled_dot_product_attention(*inputs, **moved, enable_gqa=heads > 2)
        return out, torch.autograd.grad(out.sin().sum(), inputs)

    assert_like_cpu(program, device)
    assert not {(2, heads, 3, 4), (2 * heads, 3, 4)} & saved


def test_attention_has_a_second_derivative_on_request(device):
    def program(device):
        x = noise(1, 2, 3, 4).to(device).requires_grad_()
        with sdpa_kernel(SDPBackend.MATH):
            out = F.scaled_dot_product_attention(x, x, x)
        return torch.autograd.grad(
            torch.autograd.grad(out.sum(), x, create_graph=True)[0].norm(), x
        )

    assert_like_cpu(program, device)


def test_packed_sequences(device):
    def program(device):
        torch.manual_seed(0)
        layer, x = nn.LSTM(4, 5).to(device), noise(3, 2, 4).to(device).requires_grad_()
        packed = nn.utils.rnn.pack_padded_sequence(x, [2, 3], enforce_sorted=False)
        padded, _ = nn.utils.rnn.pad_packed_sequence(layer(packed)[0])
        return padded, torch.autograd.grad(padded.sum(), x)

    assert_like_cpu(program, device)


def block(x):
    return F.layer_norm(F.linear(x, x.new_ones(3, 3).tril()).tanh(), (3,)) * x


def second_derivative(x):
    (first,) = torch.autograd.grad(block(x.requires_grad_()).sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)


def dual(x):
    with torch.autograd.forward_ad.dual_level():
        return tuple(torch.autograd.forward_ad.unpack_dual(block(torch._make_dual(x, x.cos(), 0))))


@each(
    "derive",
    twice=second_derivative,
    forward=dual,
    jvp=lambda x: torch.func.jvp(block, (x,), (x.cos(),)),
    per_sample=torch.func.vmap(torch.func.grad(lambda x: block(x).sum())),
    jacobian=torch.func.jacrev(block),
    hessian=torch.func.hessian(lambda x: block(x).sum()),
    functionalized=torch.func.functionalize(lambda x: block(x.clone().mul_(2))),
)
def test_derivatives_and_transforms(device, derive):
    assert_like_cpu(lambda device: derive(noise(2, 3).to(device)), device, atol=1e-3, rtol=1e-3)


def test_backward_crosses_devices(device, second_device):
    x = torch.tensor([1.0, 2], requires_grad=True)
    with phisdk.trace() as trace:
        (x.to(device).square().to(second_device) * 3).cpu().sum().backward()
    assert x.grad.tolist() == [6, 12]
    assert trace.launches_by_place[phisdk.Place("sim:1")] >= 2


def test_activations_can_be_kept_on_the_host(device):
    def program(device):
        model = network(device)
        with torch.autograd.graph.save_on_cpu():
            loss_of(model).backward()
        return model[0].weight.grad

    assert_like_cpu(program, device)
