"""Whatever the place, dtype, strides, offset, layout, aliasing and fallback, PyTorch's answer."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

import phisdk
from phisdk import ops
from support.interop import assert_matches, to_phisdk

F = torch.nn.functional
PLACES = st.sampled_from(["cpu", "sim:0", "sim:1", "sim_xpu", "gpu_interp"])
DTYPES = [torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64]
SHAPE = (2, 3, 4, 4)
BASE = (3, 7, 9, 9)


@st.composite
def views(draw):
    """A function that cuts the same view of SHAPE out of either library's base tensor."""
    order = draw(st.sampled_from([(0, 1, 2, 3), (0, 2, 3, 1), (3, 1, 0, 2), (0, 1, 3, 2)]))
    steps = [1, *(draw(st.integers(1, 2)) for _ in range(3))]
    cuts = [
        slice(start := draw(st.integers(0, 1)), start + size * step, step)
        for size, step in zip(SHAPE, steps, strict=True)
    ]
    sizes = draw(st.sampled_from([SHAPE, BASE]))
    start = draw(st.integers(0, 5))

    def cut(base):
        memory = base[start : start + np.prod(sizes)].view([sizes[dim] for dim in order])
        whole = memory.permute(np.argsort(order).tolist())
        return whole if sizes == SHAPE else whole[tuple(cuts)]

    return cut


def _float64(function):
    """Small integers make these exact in any precision, and PyTorch lacks some dtypes."""
    return lambda x, y: function(x.double(), y.double()).to(torch.result_type(x, y))


CALLS = {
    "add": (ops.add, torch.add),
    "where": (lambda x, y: ops.where(x < y, x, y[0]), lambda x, y: torch.where(x < y, x, y[0])),
    "matmul": (ops.matmul, _float64(torch.matmul)),
    "conv2d": (
        lambda x, y: ops.conv2d(x, y[:, :, :2, :3], padding=1),
        _float64(lambda x, y: F.conv2d(x, y[:, :, :2, :3], padding=1)),
    ),
    "sum": (lambda x, y: ops.sum(x, (0, 2)), lambda x, y: x.sum((0, 2))),
    "cumsum": (lambda x, y: ops.cumsum(x, 1), lambda x, y: x.cumsum(1)),
    "cat": (lambda x, y: ops.cat([x, y, x], 1), lambda x, y: torch.cat([x, y, x], 1)),
    "argmax": (lambda x, y: ops.argmax(x, 2), lambda x, y: x.argmax(2)),
    "mul_": (ops.mul_, lambda x, y: x.copy_(x * y) if x is y else x.mul_(y)),
    "copy_": (ops.copy_, torch.Tensor.copy_),
    "out=": (lambda x, y: ops.neg(y, out=x), lambda x, y: torch.mul(y, -1, out=x)),
}


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=40)
@given(
    places=st.tuples(PLACES, PLACES),
    dtypes=st.tuples(*[st.sampled_from(DTYPES)] * 2),
    cuts=st.tuples(views(), views()),
    aliasing=st.sampled_from(["none", "none", "same storage", "same tensor"]),
    forced=st.booleans(),
)
def test_matches_pytorch(name, places, dtypes, cuts, aliasing, forced):
    rng = np.random.default_rng(0)
    theirs = [torch.tensor(rng.integers(-3, 4, np.prod(BASE) + 5)).to(dtype) for dtype in dtypes]
    ours = [to_phisdk(base, place) for base, place in zip(theirs, places, strict=True)]

    def arguments(bases):
        x = cuts[0](bases[0])
        return x, x if aliasing == "same tensor" else cuts[1](bases[aliasing == "none"])

    our_call, their_call = CALLS[name]
    with phisdk.config(fallback="allow", force_fallback=["*"] * forced):
        try:
            their_call(*arguments([base.clone() for base in theirs]))
        except RuntimeError:
            with pytest.raises(phisdk.PhiError):
                our_call(*arguments(ours))
        else:
            # Where PyTorch cannot see an overlap its result is undefined; ours reads first.
            x, y = arguments(theirs)
            assert_matches(our_call(*arguments(ours)), their_call(x, y.clone()), rtol=0, atol=0)
    for our_base, their_base in zip(ours, theirs, strict=True):
        assert_matches(our_base, their_base, rtol=0, atol=0)
