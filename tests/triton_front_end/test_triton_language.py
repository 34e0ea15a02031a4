"""Triton's language on each backend that compiles C, against PyTorch on the CPU."""

import math
import runpy

import pytest

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")

import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

import phisdk
from support.installing import ROOT

F = torch.nn.functional
EXAMPLES = runpy.run_path(str(ROOT / "examples" / "user_kernels.py"))


def launched(device, kernel, grid, *args, **options):
    """The tensors among `args`, after a launch on copies of them."""
    moved = [x.to(device) if isinstance(x, torch.Tensor) else x for x in args]
    with phisdk.config(fallback="error"):
        kernel[grid](*moved, **options)
    return [x.cpu() for x in moved if isinstance(x, torch.Tensor)]


def same(actual, expected, tolerance=0):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "reference", "shapes"),
    [
        ("softmax", lambda x: x.softmax(1), [(5, 781)]),
        ("softmax", lambda x: x.softmax(1), [(3, 200_001)]),
        ("rms_norm", lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), [(5, 781), (781,)]),
        ("matmul", torch.matmul, [(150, 70), (70, 133)]),
        ("attention", F.scaled_dot_product_attention, [(1, 2, 150, 32)] * 3),
    ],
)
def test_the_examples(device, name, reference, shapes):
    if shapes[0][-1] > 2**16 and "groups" in phisdk.torch.place_of(device).backend:
        shapes = [(3, 20_001)]
    inputs = [torch.randn(shape) for shape in shapes]
    same(EXAMPLES[name](*(x.to(device) for x in inputs)).cpu(), reference(*inputs), 1e-4)


@triton.jit
def _halved_or_tripled(x):
    if x % 2 == 0:
        return x // 2
    return 3 * x + 1


@triton.jit
def collatz(steps, fibonacci, starts):
    start = tl.load(starts + tl.program_id(0))
    if start < 1:
        return
    count, older, newer = 0, tl.arange(0, 4), tl.arange(0, 4) + 1
    while start != 1:
        start = _halved_or_tripled(start)
        older, newer = newer, older + newer
        count += 1
    tl.store(steps + tl.program_id(0), count)
    tl.store(fibonacci + tl.program_id(0) * 4 + tl.arange(0, 4), older)


def test_control_flow_and_values_that_swap(device):
    starts = torch.tensor([6, 0, 7, 1], dtype=torch.int32)
    unset = torch.full((4, 5), -1, dtype=torch.int32)
    steps, pairs, _ = launched(
        device, collatz, (4,), unset[:, 0].clone(), unset[:, 1:].clone(), starts
    )
    assert steps.tolist() == [8, -1, 16, 0]
    older, newer = torch.arange(4), torch.arange(4) + 1
    for _ in range(16):
        older, newer = newer, older + newer
    same(pairs[2].long(), older)


@triton.jit
def ping_pong(first, second, turns, N: tl.constexpr):
    source, target = first + tl.arange(0, N), second + tl.arange(0, N)
    for _ in range(turns):
        tl.store(target, tl.load(source) * 2)
        source, target = target, source


def test_pointers_that_change_buffers(device):
    first, second = launched(device, ping_pong, (1,), torch.ones(32), torch.zeros(32), 3, 32)
    assert set(first.tolist()) == {4} and set(second.tolist()) == {8}


@triton.jit
def shift(out, x, n, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(out + i, tl.load(x + i, i < n), i < n)


def test_a_tile_is_loaded_whole_before_it_is_stored(device):
    x = torch.arange(1000.0).to(device)
    shift[(1,)](x[1:], x, 999, 1024)
    same(x.cpu(), torch.cat([torch.zeros(1), torch.arange(999.0)]))


@triton.jit
def _welford(mean, spread, count, other_mean, other_spread, other_count):
    total, step = count + other_count, other_mean - mean
    share = other_count / total
    return mean + step * share, spread + other_spread + step * step * count * share, total


@triton.jit
def _recurrence(factor, state, next_factor, next_state):
    return factor * next_factor, state * next_factor + next_state


@triton.jit
def along_an_axis(variance, largest, states, ordered, x, AXIS: tl.constexpr, N: tl.constexpr):
    i = tl.arange(0, N)
    cells = i[:, None] * N + i[None, :]
    values = tl.load(x + cells)
    ones = tl.full((N, N), 1.0, tl.float32)
    _, spread, count = tl.reduce((values, ones * 0, ones), AXIS, _welford)
    tl.store(variance + i, spread / count)
    tl.store(largest + i, tl.argmax(values, AXIS))
    tl.store(states + cells, tl.associative_scan((ones / 2, values), AXIS, _recurrence, True)[1])
    tl.store(ordered + i, tl.sort(tl.load(x + i), descending=True))


@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_scans_and_sort(device, axis):
    x, vector = torch.randn(32, 32), torch.empty(32)
    variance, largest, states, ordered, _ = launched(
        device,
        along_an_axis,
        (1,),
        vector,
        vector.int(),
        torch.empty_like(x),
        vector.clone(),
        x,
        axis,
        32,
    )
    same(variance, x.var(axis, correction=0), 1e-5)
    same(largest.long(), x.argmax(axis))
    expected = x.movedim(axis, 0).clone()
    for i in reversed(range(31)):
        expected[i] += expected[i + 1] / 2
    same(states, expected.movedim(0, axis), 1e-5)
    same(ordered, x[0].sort(descending=True).values)


@triton.jit
def tally(sums, peak, halves, tickets, counter, x, N: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    values = tl.load(x + i)
    tl.atomic_add(sums + i % 7, values)
    tl.atomic_max(peak, tl.max(values, 0))
    tl.atomic_add(halves + tl.program_id(0) % 3, 1.0)
    tl.store(tickets + tl.program_id(0), tl.atomic_add(counter, 1))


def test_atomics_from_many_programs(device):
    x = torch.randint(-9, 10, (600 * 64,)).float()
    outputs = torch.zeros(7), torch.tensor(-math.inf), torch.zeros(4).half()
    outputs += torch.zeros(600, dtype=torch.int32), torch.tensor(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        sums, peak, halves, tickets, *_ = launched(device, tally, (600,), *outputs, x, 64)
    finally:
        torch.set_num_threads(threads)
    same(sums, torch.zeros(7).index_add(0, torch.arange(len(x)) % 7, x))
    assert peak == x.max() and halves.tolist() == [200, 200, 200, 0]
    assert sorted(tickets.tolist()) == list(range(600))


@triton.jit
def rearrange(out, picked, counts, x, index):
    i = tl.arange(0, 64)
    values, wanted = tl.load(x + i), tl.load(index + i)
    even, odd = tl.split(tl.reshape(values, (4, 8, 2)))
    tl.store(out + i, tl.reshape(tl.permute(tl.join(odd, even), (2, 0, 1)), (64,)))
    tl.store(picked + i, tl.gather(values, wanted, 0))
    tl.store(counts + i, tl.histogram(wanted, 64))


def test_reshape_split_join_gather_and_histogram(device):
    x, index = torch.randn(64), torch.randint(64, (64,), dtype=torch.int32)
    out, picked, counts, *_ = launched(device, rearrange, (1,), x * 0, x * 0, index * 0, x, index)
    same(out, torch.cat([x[1::2], x[::2]]))
    same(picked, x[index])
    same(counts.long(), index.bincount(minlength=64))


@triton.jit
def batched_dot(out, a, b, N: tl.constexpr):
    cells = tl.reshape(tl.arange(0, 2 * N * N), (2, N, N))
    tl.store(out + cells, tl.dot(tl.load(a + cells), tl.permute(tl.load(b + cells), (0, 2, 1))))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int8])
def test_dot(device, dtype):
    a, b = torch.randint(-50, 50, (2, 2, 32, 32)).to(dtype)
    out = torch.empty(2, 32, 32, dtype=torch.float64)
    same(launched(device, batched_dot, (1,), out, a, b, 32)[0], a.double() @ b.double().mT)


@triton.jit
def described(out, x, m, n):
    target = tl.make_tensor_descriptor(out, [m, n], [n, 1], [8, 16])
    corner = [tl.program_id(0) * 8, tl.program_id(1) * 16]
    target.store(corner, x.load(corner) + 1)


def test_tensor_descriptors(device):
    x, out = torch.randn(11, 20), torch.zeros(12, 20).to(device)
    described[(2, 2)](out, TensorDescriptor.from_tensor(x.to(device), [8, 16]), 11, 20)
    same(out.cpu(), F.pad(x + 1, (0, 0, 0, 1)))


@triton.jit
def draw(bits, normal, seed, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(bits + i, tl.randint(seed, i))
    tl.store(normal + i, tl.randn(seed, i))


def test_random_numbers_are_philox(device):
    bits, normal = launched(device, draw, (1,), torch.empty(4096).int(), torch.empty(4096), 0, 4096)
    # The first word of Philox4x32-10 for a zero counter and key, as its authors publish it.
    assert bits[0] == 0x6627E8D5
    assert abs(normal.mean()) < 0.06 and abs(normal.std() - 1) < 0.06


@triton.jit
def apply(out, x, n, FUNCTION: tl.constexpr, N: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + i, getattr(libdevice, FUNCTION)(tl.load(x + i, i < n)), i < n)


_LIBDEVICE = {
    "tanh": torch.tanh, "erfinv": torch.erfinv, "normcdf": torch.special.ndtr, "log1p": torch.log1p,
    "rint": torch.round, "exp10": lambda x: 10**x, "sinpi": lambda x: (x * math.pi).sin(),
    "cospi": lambda x: (x * math.pi).cos(), "rsqrt": torch.rsqrt, "exp2": torch.exp2,
    "normcdfinv": torch.special.ndtri, "floor": torch.floor, "fast_expf": torch.exp,
}  # fmt: skip


@pytest.mark.parametrize("name", _LIBDEVICE)
def test_libdevice(cc, name):
    x = torch.cat([torch.linspace(-1.5, 1.5, 301), torch.tensor([1e-6, 0.999999, math.nan])])
    out, _ = launched(cc, apply, (3,), torch.empty_like(x), x, len(x), name, 128)
    same(out, _LIBDEVICE[name](x.double()).float(), 2e-6)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_counting_bits(cc, dtype):
    width, x = 8 * dtype.itemsize, torch.tensor([0, 1, -1, 40, torch.iinfo(dtype).min], dtype=dtype)
    texts = [f"{n % 2**width:0{width}b}" for n in x.tolist()]
    for name, count in {
        "popc": lambda text: text.count("1"),
        "clz": lambda text: width - len(text.lstrip("0")),
        "ffs": lambda text: text[::-1].find("1") + 1,
        "brev": lambda text: int(text[::-1], 2) - text.endswith("1") * 2**width,
    }.items():
        out, _ = launched(cc, apply, (1,), torch.empty_like(x), x, len(x), name, 8)
        assert out.tolist() == list(map(count, texts)), name


@triton.jit
def convert(out, x, n, N: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + i, tl.load(x + i, i < n).to(out.dtype.element_ty), i < n)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_converts_exactly_and_saturates(device, dtype):
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    same(launched(device, convert, (1,), torch.empty(256), every, 256, 256)[0], every.float())
    largest = torch.finfo(dtype).max
    x = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float()
    out = torch.empty(len(x), dtype=torch.uint8).view(dtype)
    out, _ = launched(device, convert, (256,), out, x, len(x), 256)
    same(out.float(), x.clamp(-largest, largest).to(dtype).float())


@triton.jit
def unsigned(out, x, y, N: tl.constexpr):
    i = tl.arange(0, N)
    a, b = tl.load(x + i).to(tl.uint32), tl.load(y + i).to(tl.uint32)
    tl.store(out + i, (a // b + (a >> 3) + tl.umulhi(a, b) + (a < b) + a % b).to(tl.int64))


def test_unsigned_integers(device):
    x, y = torch.randint(1, 2**32, (2, 64))
    out, *_ = launched(device, unsigned, (1,), torch.empty_like(x), x, y, 64)
    pairs = zip(x.tolist(), y.tolist(), strict=True)
    assert out.tolist() == [
        (a // b + (a >> 3) + (a * b >> 32) + (a < b) + a % b) % 2**32 for a, b in pairs
    ]
