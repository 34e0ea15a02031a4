"""Layers, sizes and values that the op database has no samples for, against the CPU."""

import copy

import pytest

torch = pytest.importorskip("torch")

import phisdk
import phisdk.torch

F, nn = torch.nn.functional, torch.nn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_matches(function, *args, gradients=False, place="sim", **tolerance):
    """`function` gives the CPU's results with no fallback, and with `gradients` those too."""

    def run(device):
        given = [x.to(device, copy=True) if torch.is_tensor(x) else x for x in args]
        leaves = [x for x in given if gradients and torch.is_tensor(x) and x.is_floating_point()]
        called = function
        if isinstance(function, nn.Module):
            called = copy.deepcopy(function).to(device)
            leaves += called.parameters() if gradients else []
        for x in leaves:
            x.requires_grad_()
        with torch.set_grad_enabled(gradients):
            made = called(*given)
        results = [x for x in (made if isinstance(made, tuple) else [made]) if x is not None]
        if leaves:
            upstream = torch.linspace(0.5, 2, results[0].numel()).view(results[0].shape)
            results += torch.autograd.grad(results[0], leaves, upstream.to(results[0]))
        return [x.detach().cpu() for x in results]

    expected = run("cpu")
    with phisdk.config(fallback="error"):
        actual = run(phisdk.torch.device(place))
    tolerance = {"rtol": 1e-4, "atol": 2e-5} | tolerance
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)


CAUSAL = torch.ones(5, 5, dtype=torch.bool).triu(1)
PADDING = torch.arange(5) >= torch.tensor([[5], [3]])


@pytest.mark.parametrize("masks", [(), (CAUSAL,), (None, PADDING), (CAUSAL, PADDING)])
@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_encoder_layer_in_inference(masks, norm_first, activation):
    options = {"activation": activation, "norm_first": norm_first, "batch_first": True}
    layer = nn.TransformerEncoderLayer(8, 2, 12, **options).eval()
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.4)
    assert_matches(layer, torch.randn(2, 5, 8), *masks)


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x, *options):
        return super().forward(x, x, x, *options)


@pytest.mark.parametrize("options", [(), (PADDING, False), (None, True, CAUSAL, False)])
def test_multi_head_attention_in_inference(options):
    assert_matches(SelfAttention(8, 2, batch_first=True).eval(), torch.randn(2, 5, 8), *options)


@pytest.mark.parametrize("dim", [0, 2])
def test_weight_norm(dim):
    layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 2), dim=dim)
    assert_matches(layer, torch.randn(2, 3, 6), gradients=True)


@pytest.mark.parametrize("length", [1, 2, 63, 65, 127, 400, 2 * 131, 4096, 9000])
def test_fourier_transforms_of_any_length(length):
    x = torch.randn(2, length)
    assert_matches(lambda x: torch.view_as_real(torch.fft.rfft(x, norm="ortho")), x)
    assert_matches(lambda x: torch.fft.irfft(torch.fft.rfft(x), length), x)


def test_a_fourier_transform_of_a_large_prime_length_falls_back():
    x = torch.randn(2053)
    with phisdk.config(fallback="allow"), phisdk.trace() as trace:
        actual = torch.fft.rfft(x.to(phisdk.torch.device("sim")))
    torch.testing.assert_close(actual.cpu(), torch.fft.rfft(x))
    assert "prime" in trace.reasons["aten._fft_r2c"]


@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize("joined", [False, True])
def test_ctc_loss_with_ragged_repeated_empty_and_impossible_targets(joined, zero_infinity):
    targets = torch.tensor([[1, 1, 2, 3], [3, 2, 99, 99], [99, 99, 99, 99], [2, 2, 2, 99]])
    options = [9, 4, 3, 4], [4, 2, 0, 3], 0, "none", zero_infinity
    assert_matches(
        lambda x, targets: F.ctc_loss(x, targets, *options),
        torch.randn(9, 4, 5).log_softmax(2),
        targets[targets < 99] if joined else targets,
        gradients=True,
    )


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 2e-6), (torch.float64, 1e-13)])
def test_erfinv_from_zero_to_one(dtype, rtol):
    small = torch.logspace(-30, -0.1, 60, dtype=dtype)
    x = torch.cat([small, small - 1, torch.tensor([0, 1, -1, 2, torch.nan], dtype=dtype)])
    # The CPU's own erfinv loses digits near 1, so the definition is the reference.
    with phisdk.config(fallback="error"):
        found = x.to(phisdk.torch.device("sim")).erfinv().cpu().double()
    torch.testing.assert_close(
        found.erf(), x.double().where(x < 2, torch.nan), rtol=rtol, atol=0, equal_nan=True
    )
    tails = (1 - x.double().abs()).where(x < 2, torch.nan)
    torch.testing.assert_close(found.abs().erfc(), tails, rtol=20 * rtol, atol=0, equal_nan=True)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.float64, 1e-12)])
def test_digamma_at_and_between_its_poles(dtype, limit):
    edges = torch.tensor([0, -0.0, -3, 1e-20, 1e30, torch.inf, -torch.inf, torch.nan])
    x = torch.cat([torch.linspace(-30.37, 30, 41), edges]).to(dtype)
    assert_matches(torch.digamma, x, rtol=limit, atol=limit)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("corners", [False, True])
def test_grid_sample_far_outside_a_thin_image(mode, padding, corners):
    x, grid = torch.randn(2, 3, 1, 5), torch.randn(2, 4, 3, 2) * 3
    assert_matches(F.grid_sample, x, grid, mode, padding, corners, gradients=True)


def test_max_pool1d_of_a_transposed_input_can_be_viewed():
    assert_matches(lambda x: F.max_pool1d(x.mT, 2).view(2, -1), torch.randn(2, 6, 3))


STORES = [
    lambda x, value: torch.full((), value, dtype=x.dtype, device=x.device),
    lambda x, value: torch.full_like(x, value),
    lambda x, value: x[:1].fill_(value),
    lambda x, value: x.masked_fill(x == 0, value),
    lambda x, value: torch.where(x == 0, value, x),
    lambda x, value: torch.threshold(x, 1, value),
    lambda x, value: F.pad(x, (1, 0), value=value),
    lambda x, value: x.__setitem__(x == 0, value) or x,
]


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32])
@pytest.mark.parametrize("value", [-1, 300, -1e9, 1e39])
def test_a_number_overflows_where_it_does_on_the_cpu(store, dtype, value):
    def outcome(device):
        try:
            return store(torch.zeros(2, dtype=dtype, device=device), value).tolist()
        except RuntimeError as error:
            assert "overflow" in str(error)

    assert outcome(phisdk.torch.device("sim")) == outcome("cpu")


@pytest.mark.parametrize("place", ["sim", None])
def test_an_exponent_never_wraps(place):
    x = torch.full((2,), 2, dtype=torch.int8, device=place and phisdk.torch.device(place))
    with pytest.raises(RuntimeError, match="overflow"):
        x**256


def test_integer_arange_from_whole_floats():
    assert_matches(
        lambda x: torch.arange(7.0, -3, -2.0, dtype=x.dtype, device=x.device), torch.tensor(0)
    )


def test_a_half_product_is_rounded_only_after_its_bias():
    a = torch.full((1, 2, 2), 200, dtype=torch.float16)
    assert_matches(torch.baddbmm, a * -200, a, a, rtol=0, atol=0)


@pytest.mark.parametrize("dim", [1, -3])
def test_cat_skips_empty_vectors_along_any_dimension(dim, prepared, device):
    def joined(empty):
        return torch.cat([empty, empty.double()], dim)

    actual = prepared(joined)(torch.empty(0).to(device))
    torch.testing.assert_close(actual.cpu(), joined(torch.empty(0)))


def test_transposed_3d_convolution_keeps_channels_last(device):
    x = torch.randn(2, 3, 4, 4, 4).contiguous(memory_format=torch.channels_last_3d)
    weight = torch.randn(3, 2, 3, 3, 3)
    actual = F.conv_transpose3d(x.to(device), weight.to(device))
    assert actual.is_contiguous(memory_format=torch.channels_last_3d)
    torch.testing.assert_close(actual.cpu(), F.conv_transpose3d(x, weight), rtol=1e-4, atol=1e-5)
