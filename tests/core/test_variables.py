"""LoDTensor and SelectedRows, and the ops that use them, on every plugin."""

import numpy as np
import pytest

import phisdk
from phisdk import LoDTensor, SelectedRows, errors, ops

DATA = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
LENGTHS = [2, 0, 4, 2]
PARTS = np.split(DATA, np.cumsum(LENGTHS)[:-1])


def ragged(place):
    return LoDTensor.from_lengths(phisdk.tensor(DATA, place), LENGTHS)


@pytest.mark.parametrize(
    ("pool", "definition"),
    [
        ("sum", lambda part: part.sum(0)),
        (" AVERAGE", lambda part: part.mean(0)),
        ("sqrt", lambda part: part.sum(0) / len(part) ** 0.5),
        ("max", lambda part: part.max(0)),
        ("min", lambda part: part.min(0)),
        ("first", lambda part: part[0]),
        ("last", lambda part: part[-1]),
    ],
)
def test_sequence_pool(any_place, pool, definition):
    pooled = ops.sequence_pool(ragged(any_place), pool, pad_value=-9)
    expected = [definition(part) if len(part) else [-9] * 3 for part in PARTS]
    assert pooled.place is phisdk.Place(any_place)
    np.testing.assert_allclose(pooled.numpy(), expected, atol=1e-6)


def test_pooling_nested_sequences_keeps_the_outer_level():
    nested = LoDTensor(phisdk.tensor(DATA), [[0, 1, 4], [0, 2, 2, 6, 8]])
    assert ops.sequence_pool(nested).lod == ((0, 1, 4),)


def test_sequence_softmax(any_place):
    result = ops.sequence_softmax(ragged(any_place))
    expected = np.concatenate([np.exp(part) / np.exp(part).sum(0) for part in PARTS])
    assert result.lengths == tuple(LENGTHS)
    np.testing.assert_allclose(result.tensor.numpy(), expected, atol=1e-6)


def test_pad_and_unpad(any_place):
    padded, lengths = ops.sequence_pad(ragged(any_place), 7, max_length=5)
    expected = [np.pad(part, [(0, 5 - len(part)), (0, 0)], constant_values=7) for part in PARTS]
    np.testing.assert_array_equal(padded.numpy(), expected)
    restored = ops.sequence_unpad(padded, lengths)
    assert (restored.lengths, restored.tensor.tolist()) == (tuple(LENGTHS), DATA.tolist())


def test_padding_never_truncates():
    with pytest.raises(errors.InvalidArgumentError, match="4 does not fit in 3"):
        ops.sequence_pad(ragged("cpu"), max_length=3)


@pytest.mark.parametrize("lod", [[[0, 9]], [[1, 8]], [[0, 5, 3, 8]], [], [0, 8]])
def test_bad_offsets_are_refused(lod):
    with pytest.raises(phisdk.PhiError, match="LoD"):
        LoDTensor(phisdk.tensor(DATA), lod)


def test_transforms_and_elementwise_ops_keep_metadata():
    moved = phisdk.prepare_data(ragged("cpu"), place="sim", dtype="float64")
    assert (moved.lengths, str(moved.tensor.place)) == (tuple(LENGTHS), "sim:0")
    assert ops.relu(moved).lod == moved.lod
    rows = SelectedRows(phisdk.tensor([5, 1]), phisdk.tensor(DATA[:2]), 9)
    rows = phisdk.prepare_data(rows, place="sim:1")
    assert (rows.rows.tolist(), rows.height, str(rows.tensor.place)) == ([5, 1], 9, "sim:1")


def test_the_visitor():
    x = ragged("sim")
    assert phisdk.get_tensor(x) is x.tensor
    shared = phisdk.share_dims_and_lod(x, ops.zeros(24, place="sim:1"))
    assert (shared.lod, shared.tensor.shape) == (x.lod, (8, 3))
    phisdk.enforce_same_shape_and_dtype(x, shared)
    with pytest.raises(errors.InvalidArgumentError, match="dtype"):
        phisdk.enforce_same_shape_and_dtype(x, x.to(dtype="float64"))
    with pytest.raises(errors.InvalidArgumentError, match="LoD"):
        phisdk.enforce_same_shape_and_dtype(x, LoDTensor(x.tensor, [[0, 8]]))
    with pytest.raises(errors.DTypeError, match="cannot mix"):
        phisdk.enforce_same_shape_and_dtype(x, SelectedRows(ops.arange(8), x.tensor, 8))


def test_embedding_gradient_and_sparse_update(any_place):
    ids = np.array([[4, 1, 4, 0], [9, 4, 1, 9]])
    dense = np.zeros((10, 3), np.float32)
    np.add.at(dense, ids.ravel(), DATA)
    dense[0] = 0
    grad, index = phisdk.tensor(DATA.reshape(2, 4, 3), any_place), phisdk.tensor(ids, any_place)
    rows = ops.embedding_grad(grad, index, 10, padding_idx=0)
    assert rows.rows.tolist() == [1, 4, 9]
    np.testing.assert_allclose(ops.to_dense(rows).numpy(), dense, atol=1e-6)
    table = ops.ones((10, 3), place=any_place)
    ops.sgd_(table, rows, 0.5)
    np.testing.assert_allclose(table.numpy(), 1 - 0.5 * dense, atol=1e-6)


@pytest.mark.parametrize("place", ["sim", "sim_xpu"])
@pytest.mark.parametrize("forced", [[], ["*"]])
def test_a_sparse_update_moves_the_same_bytes_at_any_height(place, forced):
    def moved(height):
        table = ops.zeros((height, 3), place=place)
        grad = SelectedRows(ops.arange(8, place=place), phisdk.tensor(DATA, place), height)
        with phisdk.config(fallback="allow", force_fallback=forced), phisdk.trace() as trace:
            ops.sgd_(table, grad, 0.1)
        return trace.bytes_moved

    assert moved(100) == moved(100_000)


def test_rows_outside_the_table_change_nothing():
    table = ops.ones((4, 3), place="sim")
    with pytest.raises(errors.OutOfRangeError, match="height of 4"):
        ops.sgd_(table, SelectedRows(phisdk.tensor([0, 4]), phisdk.tensor(DATA[:2]), 4), 1)
    assert (table.numpy() == 1).all()
