"""Generated kernels against PyTorch: in plain C, on cc, and on OpenCL with and without groups."""

import pytest

torch = pytest.importorskip("torch")

import phisdk
from phisdk import errors, ops
from phisdk.plugin import CTarget, scalar
from support.compiling import COMPILING_PLACES, open_place, require_cc
from support.interop import assert_matches, to_phisdk
from support.plain_c import GPU_SHAPED, plain_c

F = torch.nn.functional
NAN, INF = float("nan"), float("inf")
TARGETS = {"plain_c": CTarget(threads=4), "gpu_shaped": GPU_SHAPED}


@pytest.fixture(scope="module", params=[*TARGETS, *COMPILING_PLACES])
def place(request):
    if request.param in TARGETS:
        require_cc()
        phisdk.register_backend(plain_c(request.param, TARGETS[request.param]))
        request.addfinalizer(lambda: phisdk.unregister_backend(request.param))
        return request.param
    return open_place(request.param)


@pytest.fixture
def check(place):
    torch.manual_seed(0)

    def compare(ours, theirs, *args, **tolerance):
        with phisdk.config(fallback="error"):
            actual = ours(*(to_phisdk(arg, place) for arg in args))
        assert str(actual.place) == f"{place}:0"
        assert_matches(actual, theirs(*args), **tolerance)

    return compare


def test_views_are_read_and_written_through_their_strides(check):
    def update(x, y):
        x.permute(2, 0, 1)[1::2, :, 3:] += y[1:, ::2][:, :, None]
        return x

    for size in (5, 900):
        check(update, lambda x, y: update(x.clone(), y), torch.randn(3, size, 4), torch.randn(3, 6))


def test_large_transpositions(check):
    def update(x, y):
        x += y.permute(2, 1, 0)
        return x

    x, y = torch.randn(70, 3, 45), torch.randn(45, 3, 70)
    check(update, lambda x, y: update(x.clone(), y), x, y)
    index = torch.randint(70, (45, 3, 70))

    def pick(gather):
        return lambda x, index: gather(x, 0, index.permute(2, 1, 0))

    check(pick(ops.gather), pick(torch.gather), x, index)


def test_rank_above_the_usual(check):
    def flip(x):
        return x.permute(*reversed(range(9))).contiguous()

    check(flip, flip, torch.randn((2,) * 9))


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "erf"])
def test_own_float32_functions_are_within_three_ulps(check, name):
    sweep = torch.arange(-(2**31), 2**31, 20011).int().view(torch.float32)
    edges = torch.tensor([0.0, -0.0, 1.0, INF, -INF, NAN, 88.72, 88.73, -103.9, 1e-45])
    x = torch.cat([sweep, edges, torch.linspace(-6, 6, 20001)])
    exact = getattr(torch, name)
    check(getattr(ops, name), lambda x: exact(x.double()).float(), x, rtol=3.6e-7, atol=3e-45)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_convert_exactly(check, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    check(lambda x: x.astype("float32"), torch.Tensor.float, every, rtol=0, atol=0)
    halfway = every.float()[:-1] / 2 + every.float()[1:] / 2
    beside = [torch.nextafter(halfway, torch.tensor(toward)) for toward in (INF, -INF)]
    x = torch.cat([halfway, *beside, torch.tensor([65519.9, 65520, 3.4e38, -1e-30])])
    check(lambda x: x.astype(dtype), lambda x: x.to(dtype), x, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_integers_are_exact_and_never_trap(check, dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    values = torch.tensor([low + 1, -7, -1, 1, 2, 7, 70, high], dtype=dtype)
    x, y = values[:, None], values

    def mixture(s, x, y):
        return s.floor_divide(x, y) ^ (s.remainder(x, y) * x + abs(x)) ^ (x << y) ^ (x >> y)

    def body(x, y):
        return mixture(scalar, x, y) + scalar.pow(x, y)

    check(lambda *xs: ops.fused(body, *xs), lambda x, y: mixture(torch, x, y) + x**y, x, y)
    lowest = torch.tensor([low], dtype=dtype)
    check(lambda x: ops.floor_divide(x, -1), torch.neg, lowest)


def test_numbers_arrive_at_run_time(check):
    for number in (0.5, 1e-7, 1e300, -INF):
        check(ops.mul, torch.mul, torch.randn(3), number)
    check(ops.add, torch.add, torch.tensor([1]), 2**53 + 1)
    check(lambda x: ops.fill_(x, 2.9), lambda x: x.fill_(2.9), torch.tensor([1]))


@pytest.mark.parametrize(
    ("shape", "dim"), [((3, 20), 1), ((70, 301), 1), ((301, 70), 0), ((2, 140001), 1)]
)
def test_reductions_in_each_schedule(check, shape, dim):
    x = torch.randn(shape) + 1000
    check(ops.softmax, lambda x, d: x.double().softmax(d).float(), x, dim, rtol=1e-5, atol=0)
    x = -x
    x[1, 7] = x[1, 9] = NAN
    check(ops.argmax, torch.argmax, x, dim)


def test_costly_values_carry_over_between_passes(check):
    def body(x):
        bent = scalar.tanh(x)
        weight = scalar.exp(bent - scalar.amax(bent))
        return bent + weight / scalar.sum(weight)

    def theirs(x):
        return x.tanh() + x.tanh().softmax(1)

    # The second has rows too long to keep.
    for shape in [(9, 2100), (9, 9000)]:
        check(lambda x: ops.fused(body, x, axes=(1,), out=x), theirs, torch.randn(shape))


def test_reductions_over_separate_axes(check):
    def variance(x):
        return ops.var(x, (0, 2))

    for shape in [(9, 40, 33), (90, 40, 3), (700, 9, 9)]:
        check(variance, lambda x: x.var((0, 2)), torch.randn(shape) + 10)


def test_long_sums_stay_accurate(check):
    for shape in [(3_000_000, 1), (300_000, 8)]:
        x = torch.full(shape, 0.1)
        check(ops.sum, lambda x, dim: x.double().sum(dim).float(), x, 0, rtol=1e-5, atol=0)
    check(ops.sum, torch.sum, torch.ones(4096, dtype=torch.bfloat16))


def test_scans(check):
    check(ops.cumsum, torch.cumsum, torch.ones(2, 300, dtype=torch.bool), 1)
    for dim in (0, 1):
        check(ops.cumsum, torch.cumsum, torch.rand(1100, 1030), dim, rtol=1e-5, atol=0)
    check(ops.cumprod, torch.cumprod, torch.tensor([0.0] + [10.0] * 1500), 0)


@pytest.mark.parametrize("descending", [False, True])
def test_sort_is_stable_with_nan_largest(check, descending):
    x = torch.tensor([0.0, -0.0, NAN, -NAN, INF, -INF, 1.5, -2])[torch.randint(8, (37, 5))]

    def reference(x, dim, descending):
        return x.argsort(dim=dim, descending=descending, stable=True)

    check(ops.argsort, reference, x, 0, descending)


@pytest.mark.parametrize(("shape", "k"), [((3, 1031), 7), ((2, 4096), 1), ((0, 700), 2)])
def test_the_top_of_a_long_row_keeps_the_order_of_a_stable_sort(check, shape, k):
    x = torch.randint(-200, 200, shape).float()
    x[:1, 500::170] = NAN
    x[1:2, -1] = INF

    order = x.argsort(dim=1, descending=True, stable=True)[:, :k]
    check(lambda x: ops.topk(x, k)[1], lambda x: order, x)
    check(lambda x: ops.topk(x, k)[0], lambda x: x.gather(1, order), x)


def test_indexing(check):
    table, index = torch.randn(11, 67), torch.randint(11, (50, 67))
    check(ops.gather, torch.gather, table, 0, index)
    check(ops.embedding, F.embedding, index[:2, :9], table)
    check(ops.scatter_add, torch.scatter_add, table, 0, index, torch.randn(50, 67))
    check(ops.scatter, torch.scatter, table, 1, torch.randperm(67)[None, :9], torch.randn(1, 9))


def test_faults_are_raised_at_the_next_wait_and_write_nothing(place):
    x = phisdk.tensor([1, 2, 3], place)
    for bad in (3, -1, 2**32):
        with pytest.raises(errors.OutOfRangeError, match="scatter_"):
            ops.scatter_(x, 0, phisdk.tensor([bad], place), x[2:] + 1, True).numpy()
        with pytest.raises(errors.OutOfRangeError, match="gather"):
            ops.gather(x, 0, phisdk.tensor([bad], place)).numpy()
    with pytest.raises(errors.DivisionByZeroError, match="floor_divide"):
        ops.floor_divide(x, 0).numpy()
    assert x.numpy().tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 300, 70), (2, 3, 4), (5, 131, 67), (67, 257, 130), (530, 9, 65)]
)
def test_matmul_in_each_layout(check, m, k, n):
    a, b, bias = torch.randn(2, m, k), torch.randn(2, k, n), torch.randn(n)

    def transposed(x):
        return x.mT.contiguous().mT

    for ours in (
        ops.matmul,
        lambda a, b, bias: ops.matmul(a, transposed(b), bias),
        lambda a, b, bias: ops.matmul(transposed(a), transposed(b), bias),
    ):
        check(ours, lambda a, b, bias: a @ b + bias, a, b, bias, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("k", "n"), [(7, 5), (300, 70)])
def test_a_thin_product_and_its_epilogue_are_one_launch(check, k, n):
    def body(product, gate, residual):
        return product * scalar.sigmoid(gate) + residual

    def ours(x, weight, bias, gate, residual):
        with phisdk.trace() as trace:
            ops.fused_matmul(x, weight, bias, [gate, residual], body, out=residual)
        assert trace.launches == {"fused_matmul": 1}
        return residual

    def theirs(x, weight, bias, gate, residual):
        return (x @ weight + bias) * gate.sigmoid() + residual

    shapes = [(2, k), (k, n), (n,), (2, 1), (2, n)]
    check(ours, theirs, *map(torch.randn, shapes), rtol=1e-5, atol=1e-4)


def test_outputs_may_be_each_other_s_inputs(check):
    def ours(x, y):
        ops.fused(lambda x, y: (y + 1, x * y), x, y, outputs=2, out=[x, y])
        return ops.cat([x, y])

    for size in (5, 5000):
        check(ours, lambda x, y: torch.cat([y + 1, x * y]), torch.randn(size), torch.randn(size))


def test_a_weight_gradient_keeps_its_small_tiles(check):
    def ours(grad, x):
        return ops.conv2d_weight_gradient(grad, x, (3, 2))

    def theirs(grad, x):
        return torch.nn.grad.conv2d_weight(x, (5, 3, 3, 2), grad)

    images = torch.randn(2, 5, 5, 5), torch.randn(2, 7, 6, 3)
    check(ours, theirs, *(x.permute(0, 3, 1, 2) for x in images), atol=1e-4, rtol=1e-4)


def test_matmul_accumulates_wide(check):
    ones = torch.ones(4, 4096, dtype=torch.bfloat16)
    check(ops.linear, F.linear, ones, ones)
    check(ops.matmul, torch.matmul, torch.randn(20, 30).double(), torch.randn(30, 40).double())
    check(ops.matmul, torch.matmul, torch.full((2, 3), 2**30 + 1), torch.full((3, 2), 2**30 + 1))
