"""The ways that device backends really fail, each at its smallest, through the native API."""

import math

import numpy as np
import pytest

import phisdk
from phisdk import DataLayout, DataType, errors, ops

NAN, INF = math.nan, math.inf


@pytest.fixture(params=["native", "forced fallback"])
def on(any_place, request):
    """Makes tensors on each plugin, whose ops run natively or by forced fallback."""

    def make(values, dtype=None):
        return phisdk.tensor(values, any_place, dtype)

    make.place = phisdk.Place(any_place)
    with phisdk.config(force_fallback=[] if request.param == "native" else ["*"]):
        yield make


def test_strided_write(on):
    base = on([[0.0, 1, 2], [3, 4, 5]])
    transposed = base.mT
    assert ops.add_(transposed, on([10.0, 20])).strides == (1, 3)
    ops.neg(on([1.0, 2]), out=base[:, 1])
    assert base.tolist() == [[10, -1, 12], [23, -2, 25]]


def test_strided_or_offset_read(on):
    x = on([1, 2, 3, 4, 5])
    assert (ops.sum(x[::2]).item(), ops.sum(x[1:2].expand(3)).item()) == (9, 6)
    assert ops.logical_and(on([True, True]), on([True, False])[1]).tolist() == [False, False]


def test_layout(on):
    values = np.random.default_rng(0).normal(size=(2, 3, 4, 5)).astype(np.float32)
    x = ops.copy(on(values), layout=DataLayout.NHWC)
    result = ops.batch_norm(x, None, None, training=True)
    mean, var = values.mean((0, 2, 3), keepdims=True), values.var((0, 2, 3), keepdims=True)
    np.testing.assert_allclose(result.numpy(), (values - mean) / np.sqrt(var + 1e-5), atol=1e-5)
    assert result.layout is DataLayout.NHWC


def test_aliasing(on):
    base = on([0, 0, 0, 0])
    clone = ops.clone(base)
    ops.add_(base[1:3], 1)
    assert (base.tolist(), clone.tolist()) == ([0, 1, 1, 0], [0] * 4)


def test_write_back_of_running_statistics(on):
    statistics = on([[0.0, 1.0], [0.0, 1.0]])
    x = on([[1.0, 10.0], [3.0, 30.0]])
    ops.batch_norm(x, statistics[:, 0], statistics[:, 1], training=True, momentum=0.5)
    assert statistics.tolist() == [[1, 1.5], [10, 100.5]]


def test_placement(on):
    result = 2 // on([1, 2])
    assert (result.place, result.tolist()) == (on.place, [2, 1])
    with pytest.raises(errors.UnavailableError):
        ops.empty(1, place="absent")


def test_empty_and_zero_dimensional(on):
    nothing = on(np.zeros(0, np.float32))
    assert ops.cumsum(nothing, 0).shape == (0,)
    assert (ops.sum(nothing).item(), ops.all(nothing).item()) == (0, True)
    assert math.isnan(ops.mean(nothing).item())
    assert ops.matmul(nothing.view(2, 0), nothing.view(0, 3)).tolist() == [[0] * 3] * 2
    assert ops.scatter(on([1.0, 2]), 0, on([], "int64"), nothing).tolist() == [1, 2]
    assert ops.softmax(on(3.0)).item() == 1


def test_type_promotion(on):
    clamped = ops.clamp(on([0]), 0.1)
    assert (clamped.dtype, clamped.item()) == (DataType.float32, np.float32(0.1))
    assert (on([3], "bfloat16") * 0.5).dtype is DataType.bfloat16


def test_integers_stay_exact(on):
    assert ops.abs(on([-(2**24) - 1], "int32")).item() == 2**24 + 1
    assert ops.abs(on([-(2**53) - 1])).item() == ops.add(on([0]), 2**53 + 1).item() == 2**53 + 1


@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_division_sign(on, dtype):
    x, y = on([-7], dtype), on([2], dtype)
    assert (ops.floor_divide(x, y).item(), ops.remainder(x, y).item()) == (-4, 1)
    assert (ops.div(x, y, rounding_mode="trunc").item(), ops.fmod(x, y).item()) == (-3, -1)


def test_nan_ordering(on):
    x = on([1, NAN, 3])
    assert math.isnan(ops.max(x).item())
    assert (ops.argmax(x).item(), ops.argsort(x).tolist()) == (1, [0, 2, 1])
    for result in (ops.maximum(x, 2), ops.clamp(x, 0, 2), ops.relu(x)):
        assert ops.isnan(result).tolist() == [False, True, False]


def test_stable_formulas(on):
    assert ops.gelu(on([12.0]), "tanh").item() == 12
    expected = [1 / (1 + math.e), 1 / (1 + 1 / math.e)]
    assert ops.softmax(on([1000.0, 1001])).tolist() == pytest.approx(expected)
    assert np.isnan(ops.softmax(on([-INF, -INF])).numpy()).all()
    x, mask = on(np.ones((1, 1, 2, 16), np.float32)), on([[True, True], [False, False]])
    assert ops.scaled_dot_product_attention(x, x, x, mask)[0, 0, :, 0].tolist() == [1, 0]


def test_wide_accumulation(on):
    assert ops.cumsum(on([True] * 128), 0)[-1].item() == 128
    assert ops.sum(on([1] * 4096, "bfloat16")).item() == 4096
    assert ops.vector_norm(on([300, -300], "float16")).item() == np.float16(300 * math.sqrt(2))
    identity = on(np.eye(32, dtype=np.float32))
    assert ops.matmul(identity * (1 + 2**-12), identity)[0, 0].item() == 1 + 2**-12


def test_duplicate_indices(on):
    assert ops.index_put_(on([0.0, 0]), [on([0, 0])], 1, accumulate=True).tolist() == [2, 0]


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (IndexError, lambda on: ops.index(on([1, 2]), [on([2])])),
        (IndexError, lambda on: ops.embedding(on([-1]), on([[1.0]]))),
        (IndexError, lambda on: ops.scatter(on([1]), 0, on([1]), on([1]))),
        (ValueError, lambda on: ops.dot(on([1.0, 2]), on([1.0, 2, 3]))),
        (ZeroDivisionError, lambda on: ops.floor_divide(on([1]), on([0]))),
        (ValueError, lambda on: ops.add_(on([1]).expand(2), 1)),
    ],
)
def test_validation(on, error, call):
    with pytest.raises(error) as raised:
        call(on).numpy()
    assert isinstance(raised.value, phisdk.PhiError)
    assert (on([1]) + 1).item() == 2


def test_a_batch_past_65535(on):
    assert ops.sum(ops.softmax(on(np.zeros((65_536, 2), np.float32)))).item() == 65_536


@pytest.mark.parametrize("place", ["cpu", pytest.param("sim", marks=pytest.mark.slow)])
def test_a_view_past_element_two_to_the_31(place):
    ends = ops.empty(2**31 + 2, "int8", place)[:: 2**31 + 1]
    assert ops.add_(ops.copy_(ends, phisdk.tensor([1, 2])), 1).tolist() == [2, 3]
    del ends
    phisdk.empty_cache(place)


def test_block_tails(on):
    assert ops.argmin(on([0.0, *range(20, 0, -1), 0])[1:-1]).item() == 19
    assert ops.max(on([9.0, -3, -1, -2, 9])[1:-1]).item() == -1


def test_no_hidden_mutation(on):
    x, y = on(np.zeros(37, np.float32)), on(np.ones(37, np.float32))
    assert [ops.add_(x, y)[0].item() for _ in range(2)] == [1, 2]
    ops.log_softmax(y)
    assert (y.numpy() == 1).all()


@pytest.mark.parametrize("size", [4, 100_000])
def test_transfers(on, size):
    source = np.zeros(size, np.float32)
    uploads = []
    for value in range(3):
        source[:] = value
        uploads.append(on(source) + 1)
    source[:] = -1
    crossed = [upload.to("sim:0").to("sim:1") * 2 for upload in uploads]
    assert [(str(x.place), x.numpy().mean()) for x in crossed] == [("sim:1", v) for v in (2, 4, 6)]


def test_no_stale_state(on):
    x = on([-1.0])
    assert [ops.clamp(x, low).item() for low in (0.0, 1e-7, 0)] == [0, np.float32(1e-7), 0]


def test_options_are_honoured(on):
    pooled = ops.adaptive_avg_pool2d(on([[[1.0, 2, 3, 4, 5]]]), (1, 3))
    assert pooled.tolist() == [[[1.5, 3, 4.5]]]
