"""Generated kernels in each of their forms, against PyTorch on the CPU."""

import math

import pytest

torch = pytest.importorskip("torch")

import phisdk
from phisdk import ops
from phisdk.ops import scalar as s
from support.interop import assert_matches, to_phisdk, to_torch

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
EXACT = {"rtol": 0, "atol": 0}
# On a GPU: one tile, a loop and a split, along memory and then across it; then two reduced axes.
ROWS = [
    ((5, 67), (1,)), ((2, 9000), (1,)), ((1, 30_000), (1,)),
    ((7, 70), (0,)), ((100, 70), (0,)), ((700, 70), (0,)),
    ((6, 5, 33), (0, 2)), ((4, 1), (1,)),
]  # fmt: skip


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def randint(low, high, *shape, dtype=torch.int64):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(low, high, shape, generator=generator).to(dtype)


@pytest.mark.parametrize(("shape", "dims"), ROWS)
def test_reductions_in_several_stages(place, shape, dims):
    x = randn(*shape) - 5
    ours = to_phisdk(x, place)
    for got, want in zip(
        ops.var_mean(ours, dims, correction=0), torch.var_mean(x, dims, correction=0), strict=True
    ):
        assert_matches(got, want, **CLOSE)
    assert_matches(ops.amax(ours, dims), x.amax(dims), **EXACT)
    assert_matches(ops.argmin(ours, dims[0]), x.argmin(dims[0]))


def _centred(x, scale):
    peak = s.amax(x * scale)
    return s.exp(x * scale - peak) / s.sum(s.exp(x * scale - peak)), peak


@pytest.mark.parametrize(("shape", "dims"), ROWS)
def test_outputs_for_each_element_and_each_row(place, shape, dims):
    x = randn(*shape)
    weights, peak = ops.fused(_centred, to_phisdk(x, place), 0.5, axes=dims, outputs=2)
    assert_matches(weights, (x / 2).exp() / (x / 2).exp().sum(dims, keepdim=True))
    assert_matches(peak, (x / 2).amax(dims, keepdim=True), **EXACT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("length", [3, 70_000])
def test_nan_wins_a_maximum(place, dtype, length):
    x = randn(2, length, dtype=dtype)
    x[0, 1] = math.nan
    ours = to_phisdk(x, place)
    assert_matches(ops.amax(ours, 1), x.amax(1), **EXACT)
    assert_matches(ops.amin(ours, 1), x.amin(1), **EXACT)


@pytest.mark.parametrize(("shape", "dims"), [*ROWS, ((1, 70_000), (1,))])
def test_scans(place, shape, dims):
    x = randint(-9, 10, *shape)
    assert_matches(ops.cumsum(to_phisdk(x, place), dims[0]), x.cumsum(dims[0]))
    if x.numel() < 10_000:
        signs = x.sign().float().add(0.5).sign()
        assert_matches(ops.cumprod(to_phisdk(signs, place), dims[0]), signs.cumprod(dims[0]))


def test_an_expanded_row_counts_every_element(place):
    x = randint(1, 5, 3, 1)
    ours = to_phisdk(x, place).expand(3, 9)
    assert_matches(ops.cumsum(ours, 1), x.expand(3, 9).cumsum(1))
    assert_matches(ops.sum(ours, 1), 9 * x[:, 0])
    assert_matches(ops.prod(ours, 1), x[:, 0] ** 9)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (torch.float32, (3, 1)), (torch.float32, (2, 300)), (torch.float64, (3, 65)),
        (torch.int64, (2, 64)), (torch.bool, (2, 33)), (torch.bfloat16, (5, 32)),
    ],
)  # fmt: skip
def test_sorting_is_stable_and_puts_nan_last(place, dtype, shape, descending):
    x = randint(-6, 7, *shape, dtype=dtype)
    if dtype.is_floating_point:
        x = torch.where(x == 6, math.nan, torch.where(x == 5, -0.0, x))
    expected = x.argsort(dim=1, descending=descending, stable=True)
    assert_matches(ops.argsort(to_phisdk(x, place), 1, descending), expected)


def test_a_transposing_sum(place):
    x, y = randn(2, 70, 45), randn(2, 45, 70)
    assert_matches(to_phisdk(x, place) + to_phisdk(y, place).mT, x + y.mT, **EXACT)


def test_inverting_unsigned_bits(place):
    x = randint(0, 256, 9, dtype=torch.uint8)
    assert_matches(ops.bitwise_not(to_phisdk(x, place)), ~x)


def test_signed_zeros_survive(place):
    x = to_phisdk(torch.tensor([0.0, -0.0]), place)
    assert to_torch(-x).signbit().tolist() == [True, False]
    assert to_torch(ops.fused(_times_negative_zero, x)).signbit().tolist() == [True, False]


def _times_negative_zero(x):
    return x * -0.0


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64, torch.bfloat16])
def test_duplicate_indices_add_up(place, dtype):
    x, source = randint(0, 2, 4, 6, dtype=dtype), randint(0, 3, 9, 6, dtype=dtype)
    index = randint(0, 4, 9, 6)
    ours = ops.scatter_(to_phisdk(x, place), 0, *to_phisdk([index, source], place), True)
    assert_matches(ours, x.scatter_add(0, index, source))


@pytest.mark.parametrize("bad", [5, -1, 2**40])
def test_a_bad_index_raises_and_leaves_the_device_usable(place, bad):
    table = randn(5, 8)
    ours, index = to_phisdk([table, torch.tensor([1, bad])], place)
    with pytest.raises(IndexError, match="embedding: an index is out of bounds"):
        ops.embedding(index, ours).numpy()
    with pytest.raises(IndexError, match="scatter_"):
        ops.index_copy_(ours, 0, index[1:], ours[:1] + 1).numpy()
    assert_matches(ops.embedding(index[:1], ours), table[1:2])
    assert_matches(ours, table)


def _sum_of_quotients(x, y):
    return s.sum(s.floor_divide(x, y))


def _over_the_least(x, y):
    return s.sum(x) + s.floor_divide(7, s.amin(y))


@pytest.mark.parametrize("length", [9, 30_000])
@pytest.mark.parametrize("body", [_sum_of_quotients, _over_the_least])
def test_division_by_zero_is_found_in_any_pass(place, body, length):
    x, y = torch.arange(length), torch.full((length,), 2)
    expected = (x // 2).sum() if body is _sum_of_quotients else x.sum() + 3
    assert ops.fused(body, *to_phisdk([x, y], place), axes=(0,)).item() == expected
    y[-1] = 0
    with pytest.raises(ZeroDivisionError):
        ops.fused(body, *to_phisdk([x, y], place), axes=(0,)).item()


def test_offsets_past_two_to_the_31(place):
    base = ops.empty((2**31 + 64,), "uint8", place)  # untouched pages cost nothing
    view = base.as_strided((3, 4), (2**30, 1))
    x = randint(0, 50, 3, 4, dtype=torch.uint8)
    for row in range(3):
        ops.copy_(view[row], to_phisdk(x[row], place))
    assert_matches(view + 1, x + 1)
    assert_matches(ops.sum(view, 0), x.sum(0))
    assert_matches(ops.index_select(view, 0, phisdk.tensor([2, 0], place)), x[[2, 0]])


def _swapped(x, y):
    return y + 1, x + 1


def test_outputs_may_overwrite_each_others_inputs(place):
    x, y = randn(3, 50), randn(3, 50) + 9
    ours = tuple(to_phisdk([x, y], place))
    ops.fused(_swapped, *ours, outputs=2, out=ours)
    assert_matches(ours[0], y + 1)
    assert_matches(ours[1], x + 1)
