"""The CPU's kernels against PyTorch, at sizes where they work in blocks, in any order in memory."""

import math
import tracemalloc

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import phisdk
from phisdk import ops
from phisdk.ops import scalar as s
from support.interop import assert_matches, to_phisdk, to_torch

F = torch.nn.functional
ARRANGEMENTS = ("dense", "reversed", "channels last", "gaps")


def normal(*shape):
    return lambda: torch.randn(shape)


def integers(limit, *shape):
    return lambda: torch.randint(limit, shape)


def mask(*shape):
    return lambda: torch.rand(shape) < 0.7


def with_specials(*shape):
    def draw():
        x = torch.randn(shape)
        x.view(-1)[torch.randint(x.numel(), (60,))] = torch.tensor(
            [math.nan, math.inf, -math.inf] * 20
        )
        return x

    return draw


def arranged(x, arrangement):
    ours = to_phisdk(x, "cpu")
    if arrangement == "dense" or not x.ndim:
        return ours
    if arrangement == "gaps":
        return ops.copy_(
            ops.empty((*x.shape[:-1], 2 * x.shape[-1] + 1), ours.dtype)[..., 1::2], ours
        )
    dims = list(range(x.ndim))
    order = dims[::-1] if arrangement == "reversed" else dims[:1] + dims[2:] + dims[1:2]
    return ours.permute(order).contiguous().permute(np.argsort(order).tolist())


def named(name, *draws, theirs=None, **options):
    theirs = theirs or getattr(F, name, None) or getattr(torch, name)
    return case(
        f"{name}{options or ''}",
        lambda *xs: getattr(ops, name)(*xs, **options),
        lambda *xs: theirs(*xs, **options),
        *draws,
    )


def case(label, ours, theirs, *draws):
    return pytest.param(ours, theirs, draws, id=label)


def both(label, function, *draws):
    return case(label, lambda *xs: function(ops, *xs), lambda *xs: function(torch, *xs), *draws)


def attention(query, key, *masks, **options):
    return named(
        "scaled_dot_product_attention", normal(*query), *[normal(*key)] * 2, *masks, **options
    )


def stable_topk(x, k, dim, largest):
    return tuple(t.narrow(dim, 0, k) for t in x.sort(dim=dim, descending=largest, stable=True))


def fused_case(x, y):
    def body(x, y):
        total = s.sum(x * y)
        return (
            (x - total / 100).to(x.dtype),
            total.to(x.dtype),
            s.index((0, 2)) + s.sum(s.index((1,))),
        )

    return ops.fused(body, x, y, axes=(1,), outputs=3)


def fused_expected(x, y):
    total, (a, b, c) = (x * y).sum(1, keepdim=True), x.shape
    return x - total / 100, total, torch.arange(a * c).view(a, 1, c) + b * (b - 1) // 2


CUBE, IMAGES = normal(37, 61, 43), normal(3, 8, 45, 50)
REDUCED = [((37, 61, 43), d) for d in [0, 1, 2, (0, 2), (1, 2), (0, 1, 2)]]
REDUCED += [((30011, 3), 0), ((30011, 3), 1), ((7, 13001), 1), ((700, 5), 0), ((9, 300), 1)]
CASES = [
    *(
        named(name, with_specials(37, 61, 43))
        for name in ("erf", "relu", "silu", "sigmoid", "sign")
    ),
    *(named("gelu", CUBE, approximate=kind) for kind in ("none", "tanh")),
    *(both(f"pow {y}", lambda m, x, y=y: m.pow(x, y), CUBE) for y in (2, 3, 4, 5, -1, -2, -3, 1.5)),
    named("clamp", with_specials(300, 301), min=-1, max=0.5),
    named("clamp", CUBE, min=math.nan),
    named("addcmul", CUBE, normal(61, 1), normal(37, 1, 43), value=2),
    named("lerp", CUBE, normal(43), normal()),
    named("where", mask(37, 61, 43), with_specials(37, 61, 43), normal(61, 1)),
    named("where", mask(37, 1, 1), normal(43), CUBE),
    both("repeats", lambda m, x: m.sigmoid(x.expand(500, 301)), normal(301)),
    named("softmax", normal(9001, 5), dim=1),
    named("matmul", normal(3, 40, 1), normal(3, 1, 30)),
    both("where zero", lambda m, c, x: m.where(c, 0, x), mask(61, 1), with_specials(37, 61, 43)),
    named("tril", normal(3, 300, 201), diagonal=-7),
    *(named(n, normal(*shape), dim=d) for shape, d in REDUCED for n in ("mean", "var")),
    *(named("amax", with_specials(*shape), dim=d) for shape, d in REDUCED),
    *(named("softmax", CUBE, dim=dim) for dim in range(3)),
    *(named("argmin", with_specials(37, 61, 43), dim=dim) for dim in (0, 2, None)),
    case(
        "layer_norm",
        lambda x, w, b: ops.layer_norm(x, (61, 43), w, b),
        lambda x, w, b: F.layer_norm(x, (61, 43), w, b),
        *(CUBE, normal(61, 43), normal(61, 43)),
    ),
    named("batch_norm", IMAGES, normal(8), lambda: torch.rand(8) + 1, normal(8), normal(8)),
    case("fused", fused_case, fused_expected, CUBE, normal(61, 43)),
    named("matmul", normal(3, 1, 40, 50), normal(4, 50, 30)),
    named("linear", normal(3, 40, 50), normal(30, 50), normal(30)),
    named("conv2d", IMAGES, normal(6, 8, 3, 3), normal(6), padding=1),
    named("conv2d", IMAGES, normal(6, 8, 1, 1), normal(6)),
    named("conv2d", IMAGES, normal(6, 4, 1, 1), groups=2, stride=2),
    named("conv2d", IMAGES, normal(16, 1, 5, 3), normal(16), groups=8, dilation=(2, 1), padding=3),
    named("conv2d", normal(35, 40, 7, 7), normal(6, 20, 3, 3), groups=2, padding=1),
    named("conv2d", normal(35, 40, 7, 7), normal(6, 40, 1, 1), normal(6)),
    named("conv2d", normal(1, 3, 150, 140), normal(4, 3, 7, 7), stride=2, padding=3),
    named("conv3d", normal(2, 6, 20, 13, 14), normal(4, 6, 3, 2, 3), normal(4), padding=1),
    named("conv2d", IMAGES, normal(8, 1, 5, 3), normal(8), groups=8, dilation=(1, 2), padding=2),
    named("conv2d", IMAGES, normal(8, 1, 3, 3), groups=8, stride=2),
    named(
        "conv_transpose2d",
        IMAGES,
        normal(8, 9, 3, 2),
        normal(18),
        stride=(2, 3),
        groups=2,
        padding=1,
        output_padding=(1, 2),
    ),
    named("conv_transpose3d", normal(9, 4, 5, 4, 6), normal(4, 8, 2, 3, 1), dilation=2),
    named(
        "max_pool3d",
        normal(2, 5, 20, 21, 22),
        kernel_size=3,
        stride=(1, 2, 3),
        dilation=2,
        padding=1,
        ceil_mode=True,
    ),
    named("avg_pool2d", IMAGES, kernel_size=(4, 5), stride=3, padding=(1, 2), ceil_mode=True),
    named("linear", normal(2, 300), normal(1500, 300)),
    named("erfc", with_specials(37, 61, 43)),
    named("conv_transpose2d", IMAGES, normal(8, 3, 3, 3), normal(6), stride=2, groups=2, padding=1),
    named("max_pool2d", with_specials(3, 8, 45, 50), kernel_size=3, stride=2, padding=1),
    named(
        "max_pool2d_with_indices", with_specials(3, 8, 45, 50), kernel_size=3, stride=2, padding=1
    ),
    named(
        "max_pool2d_with_indices",
        lambda: torch.randint(3, (2, 4, 30, 31)).log(),
        kernel_size=(2, 3),
        padding=1,
        ceil_mode=True,
    ),
    named("avg_pool2d", IMAGES, kernel_size=3, stride=2, padding=1, count_include_pad=False),
    attention((2, 3, 300, 16), (2, 3, 500, 16), mask(2, 1, 300, 500)),
    attention((2, 4, 300, 16), (2, 2, 200, 16), is_causal=True, enable_gqa=True),
    attention((1, 2, 150, 16), (1, 2, 400, 16), is_causal=True, scale=0.1),
    attention((9, 6, 70, 8), (9, 2, 90, 8), normal(6, 1, 90), enable_gqa=True),
    attention((2, 2, 9, 8), (2, 2, 5, 8), mask(9, 1)),
    both("gather", lambda m, x, i: m.gather(x, 1, i), CUBE, integers(61, 37, 90, 43)),
    both("index_select", lambda m, x, i: m.index_select(x, 1, i), CUBE, integers(61, 90)),
    both(
        "scatter_add",
        lambda m, x, i, y: m.scatter_add(x, 1, i, y),
        CUBE,
        integers(61, 37, 9, 43),
        normal(37, 9, 43),
    ),
    *(
        case(
            f"index_add_ {width}",
            lambda x, i, y: ops.index_add_(x, 1, i, y),
            lambda x, i, y: x.index_add_(1, i, y),
            *(normal(3, 50, width), integers(50, 70), normal(3, 70, width)),
        )
        for width in (2, 300)
    ),
    named("embedding", integers(50, 7, 9), normal(50, 33)),
    both("cat", lambda m, x, y: m.cat([x, y, x], 1), CUBE, normal(37, 2, 43)),
    *(named("cumsum", CUBE, dim=dim) for dim in (0, 2)),
    *(
        named("topk", draw, theirs=stable_topk, k=5, dim=dim, largest=largest)
        for draw in (with_specials(37, 61, 43), integers(40, 300, 301))
        for dim, largest in [(0, True), (1, False)]
    ),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("ours", "theirs", "draws"), CASES)
def test_large_operands_match_torch(ours, theirs, draws, dtype):
    torch.manual_seed(0)
    operands = [x.to(dtype) if x.is_floating_point() else x for x in (draw() for draw in draws)]
    expected = theirs(*(x.double() if x.is_floating_point() else x for x in operands))
    expected = expected if isinstance(expected, tuple) else (expected,)
    tolerance = (
        {"rtol": 1e-5, "atol": 3e-5} if dtype is torch.float32 else {"rtol": 2**-7, "atol": 1e-4}
    )
    for arrangement in ARRANGEMENTS:
        actual = ours(*(arranged(x, arrangement) for x in operands))
        for got, want in zip(actual if type(actual) is tuple else (actual,), expected, strict=True):
            inexact = want.is_floating_point()
            assert_matches(got, want.to(dtype) if inexact else want, **tolerance if inexact else {})


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("keep", [torch.isfinite, torch.isreal])
def test_casts_of_narrow_floats_are_exact(narrow, keep):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(narrow)
    every = every[keep(every)]
    ours = phisdk.tensor(every.view(torch.int16).numpy()).bitcast(narrow)
    assert_matches(ours.astype("float32"), every.float(), rtol=0, atol=0)
    steps = torch.tensor([0, 1, 0xFFF, 0x1000, 0x7FFF, 0x8000, 0x8001], dtype=torch.int32)
    between = (every.float().view(torch.int32)[:, None] + steps).view(torch.float32)
    between = between[keep(between)]
    assert_matches(to_phisdk(between, "cpu").astype(narrow), between.to(narrow), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["erf", "erfc"])
def test_error_functions_are_within_a_few_roundings(name):
    x = torch.cat([torch.linspace(0, 12, 200_001), torch.logspace(-36, 38, 5_000)])
    x = torch.cat([x, -x])
    expected = getattr(torch, name)(x.double()).float()
    assert_matches(getattr(ops, name)(to_phisdk(x, "cpu")), expected, rtol=5e-7, atol=1e-44)


@pytest.mark.parametrize(
    ("shape", "dim"), [((1 << 22,), 0), ((1 << 21, 2), 0), ((1 << 15, 3, 70), (0, 2))]
)
def test_long_sums_do_not_drift(shape, dim):
    total = ops.sum(ops.full(shape, 0.1), dim)
    exact = float(np.float32(0.1)) * math.prod(shape) / total.numel
    np.testing.assert_allclose(total.numpy(), exact, rtol=3e-6)


@pytest.mark.parametrize("size", [5, 5_000, 200_000])
def test_an_input_is_read_before_it_is_overwritten(size):
    x, y = torch.randn(2, size)
    for name, args in [("lerp", (y, 0.7)), ("silu", ()), ("pow", (3,)), ("pow", (5,)), ("elu", ())]:
        ours = to_phisdk(x, "cpu")
        getattr(ops, f"{name}_")(ours, *(to_phisdk(arg, "cpu") for arg in args))
        assert_matches(ours, (getattr(F, name, None) or getattr(torch, name))(x, *args))


@pytest.mark.parametrize("ends", [(1, 1), (2, 3), (300, 5000)])
def test_the_highest_rank_works(ends):
    shape = (ends[0], *(1,) * 62, ends[1])
    x = ops.add(ops.ones(shape), 1)
    assert x.shape == shape
    assert ops.sum(x.transpose(0, 63).astype("float64")).item() == 2 * x.numel
    np.testing.assert_array_equal(ops.sum(x, 0).reshape(-1).numpy(), 2 * ends[0])
    np.testing.assert_allclose(ops.softmax(x).reshape(-1).numpy(), 1 / ends[1], rtol=1e-6)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64, torch.float32], ids=str)
@pytest.mark.parametrize("step", [2, 4, 8, 16])
def test_negating_a_column_into_a_column(dtype, step):
    x = torch.arange(20 * step).view(20, step).to(dtype)
    out = ops.zeros((20, 2), dtype)[:, :1]
    assert_matches(ops.neg(to_phisdk(x, "cpu")[:, 1:2], out=out), -x[:, 1:2])


def test_narrow_floats_wrap_into_integers():
    x = torch.tensor([-3, 300, 7.5], dtype=torch.bfloat16)
    assert_matches(to_phisdk(x, "cpu").astype("uint8"), x.to(torch.uint8))


def test_lgamma_at_its_poles():
    x = torch.tensor([-math.inf, -3, 0, math.inf, math.nan, 2.5])
    assert_matches(ops.lgamma(to_phisdk(x, "cpu")), x.lgamma())


def test_random_numbers_do_not_depend_on_blocks():
    whole = ops.random_uniform((3, 70_001), 7, 0, 0.0, 1.0, "float32").numpy().ravel()
    for offset in (0, 69_990, 209_000):
        part = ops.random_uniform((100,), 7, offset, 0.0, 1.0, "float32").numpy()
        np.testing.assert_array_equal(whole[offset : offset + 100], part)


@pytest.mark.parametrize(
    "call",
    [
        ops.gelu,
        ops.softmax,
        lambda x: ops.layer_norm(x, 1024),
        lambda x: ops.scaled_dot_product_attention(*[x.view(1, 2, 2048, 1024)[..., :8]] * 3),
    ],
)
def test_temporaries_are_a_small_part_of_a_large_tensor(call):
    x = ops.ones((4096, 1024))
    tracemalloc.start()
    try:
        out = call(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak - out.nbytes < x.nbytes / 4


@pytest.mark.parametrize("bad", [-1, 50])
def test_a_bad_index_is_named_and_nothing_is_written(bad):
    x, index = ops.zeros((50, 300)), phisdk.tensor([3, bad])
    calls = [
        lambda: ops.embedding(index, x),
        lambda: ops.gather(x, 0, index[:, None].expand(2, 300).contiguous()),
        lambda: ops.index_add_(x, 0, index, ops.ones((2, 300))),
        lambda: ops.index_copy_(x, 0, index, ops.ones((2, 300))),
    ]
    for call in calls:
        with pytest.raises(IndexError, match=f"index {bad} is out of bounds"):
            call()
    assert not to_torch(x).any()
