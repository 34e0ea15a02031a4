"""`nn.TransformerEncoder` in inference, where the CPU packs its input into a nested tensor."""

import copy

import pytest

torch = pytest.importorskip("torch")

import phisdk
import phisdk.torch
from support.torch_device import assert_like_cpu, noise

nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore:.*(nested tensors|torch.jit.script)")
PADDING = torch.arange(5) >= torch.tensor([[4], [0], [3]])


def encoder(**options):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
    made = nn.TransformerEncoder(layer, 2, **options).eval()
    for parameter in made.parameters():
        nn.init.normal_(parameter, std=0.4)
    return made


def assert_encodes_like_cpu(model, device, x=None, padding=PADDING, change=lambda model: model):
    x = noise(3, 5, 8) if x is None else x

    @torch.no_grad()
    def program(on):
        out = change(copy.deepcopy(model).to(on))(x.to(on), None, padding.to(on))
        assert type(out) is torch.Tensor
        return out

    assert_like_cpu(program, device, rtol=1e-4, atol=1e-5)


def test_padded_positions_are_zero_whatever_they_held(device):
    x = noise(3, 5, 8).masked_fill(PADDING[..., None], torch.nan)
    assert_encodes_like_cpu(encoder(), device, x)


def hooked(model):
    model.layers[0].linear1.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize("change", [hooked, torch.jit.script])
def test_with_hooks_or_scripted(change):
    assert_encodes_like_cpu(encoder(), phisdk.torch.device("sim"), change=change)


def test_a_last_norm_sees_the_zeros():
    assert_encodes_like_cpu(encoder(norm=nn.LayerNorm(8)), phisdk.torch.device("sim"))


def test_without_the_mask_check(prepared):
    assert_encodes_like_cpu(encoder(mask_check=False), phisdk.torch.device("sim"), change=prepared)


def test_padding_on_the_left_is_only_a_mask():
    assert_encodes_like_cpu(encoder(), phisdk.torch.device("sim"), None, PADDING[[0, 2, 2]].flip(1))


def test_a_sequence_of_nothing_but_padding_stays_finite(prepared):
    device, model, x = phisdk.torch.device("sim"), encoder(), noise(3, 5, 8)
    with torch.no_grad():
        expected = model(x, None, PADDING)
        actual = prepared(model.to(device))(x.to(device), None, PADDING.to(device)).cpu()
    assert actual.isfinite().all()
    torch.testing.assert_close(actual[~PADDING], expected[~PADDING], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("padding", [None, PADDING])
def test_each_layer_launches_the_attention_kernel(padding, prepared):
    device = phisdk.torch.device("sim")
    model, x = encoder().to(device), noise(3, 5, 8).to(device)
    padding = padding if padding is None else padding.to(device)
    for run, layers in ((model, 2), (model.layers[0], 1)):
        with torch.no_grad(), phisdk.config(fallback="error"), phisdk.trace() as trace:
            prepared(run)(x, None, padding)
        assert trace.launches["scaled_dot_product_attention"] == layers
