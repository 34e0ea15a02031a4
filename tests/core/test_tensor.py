"""Places, dtypes, views, and arrays in and out."""

import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import phisdk
from phisdk import DataType, Place, errors, ops

BASE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def test_importing_phisdk_imports_neither_torch_nor_triton():
    code = "import sys, phisdk; phisdk.backends(); print({'torch', 'triton'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("text", ["sim", "SIM", " sim:0 ", "Sim : 0", "sim:00\r\n"])
def test_places_as_people_type_them(text):
    assert Place(text) is Place("sim", 0)
    assert str(Place(text)) == "sim:0"


@given(st.text() | st.from_regex(r"[a-zA-Z_ ]{0,6}:?-?\d{0,6}", fullmatch=True) | st.integers())
def test_any_place_opens_or_gives_an_sdk_error(text):
    try:
        place = ops.empty(1, place=text).place
    except phisdk.PhiError as error:
        assert "place" in str(error) or "backend" in str(error) or "there is no" in str(error)
    else:
        assert place.backend in phisdk.backends()


@pytest.mark.parametrize("name", ["Float32", " float32\n", "torch.float32", "FP32", np.float32])
def test_dtypes_as_people_type_them(name):
    assert DataType(name) is DataType.float32


def test_there_are_fourteen_dtypes():
    assert len(DataType) == 14
    assert DataType.bfloat16.numpy == ml_dtypes.bfloat16


@pytest.mark.parametrize("place", ["cpu", "sim", "sim_xpu"])
@pytest.mark.parametrize(
    ("ours", "numpys"),
    [
        (lambda x: x[1, ::2, 1:], lambda x: x[1, ::2, 1:]),
        (lambda x: x[..., None, -1], lambda x: x[..., None, -1]),
        (
            lambda x: x.permute(2, 0, 1).reshape(4, -1),
            lambda x: x.transpose(2, 0, 1).reshape(4, -1),
        ),
        (lambda x: x.mT.flatten(), lambda x: x.mT.flatten()),
        (lambda x: x[:, :1].expand(2, 5, 4), lambda x: np.broadcast_to(x[:, :1], (2, 5, 4))),
        (lambda x: x.narrow(2, 1, 0), lambda x: x[:, :, 1:1]),
        (lambda x: x.bitcast("int32"), lambda x: x.view(np.int32)),
    ],
)
def test_views_match_numpy(place, ours, numpys):
    np.testing.assert_array_equal(
        ours(phisdk.tensor(BASE, place)).numpy(), numpys(BASE), strict=True
    )


def test_a_view_outside_its_storage_is_refused():
    with pytest.raises(errors.OutOfRangeError, match="outside a storage"):
        phisdk.tensor(BASE, "sim").as_strided((5, 5), (5, 1))


def test_numpy_and_dlpack_share_memory_both_ways():
    array = BASE.copy()
    for shared in (phisdk.from_numpy(array[:, 1]), phisdk.from_dlpack(array[:, 1])):
        assert np.shares_memory(shared.numpy(), array)
        assert np.shares_memory(np.from_dlpack(shared), array)
    assert not np.shares_memory(phisdk.tensor(array).numpy(), array)


def test_opaque_memory_is_not_exported():
    with pytest.raises(errors.PreconditionError, match="opaque"):
        np.from_dlpack(phisdk.tensor(BASE, "sim"))


def _unaligned():
    array = np.zeros(BASE.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(BASE.shape)
    array[...] = BASE
    return array


@pytest.mark.parametrize("place", ["cpu", "sim"])
@pytest.mark.parametrize(
    "array",
    [BASE[::-1, :, ::-1], np.broadcast_to(BASE, BASE.shape), BASE.astype(">f4"), _unaligned()],
    ids=["reversed", "read-only", "byte-swapped", "unaligned"],
)
def test_awkward_arrays_keep_their_values(array, place):
    before = array.tolist()
    assert phisdk.tensor(array, place).tolist() == before
    assert ops.add(ops.zeros((), place=place), array).tolist() == before
    assert ops.add_(phisdk.from_numpy(array), 1).tolist() == (np.array(before) + 1).tolist()
    assert array.tolist() == before


def test_pickling_keeps_values_and_place():
    copy = pickle.loads(pickle.dumps(phisdk.tensor(BASE, "sim:1")[1]))
    assert (copy.tolist(), str(copy.place)) == (BASE[1].tolist(), "sim:1")


@pytest.mark.parametrize("shape", [(1,) * 65, (2**30, 2**30)])
def test_rank_and_size_have_limits(shape):
    with pytest.raises(errors.LimitError, match="limit"):
        ops.empty(shape, place="sim")


def test_released_memory_is_reused():
    device = phisdk.get_device("sim")
    ops.empty(100_000, place="sim")
    used = device.used
    for size in range(100_000, 100_050):
        ops.empty(size, place="sim")
    assert device.used == used


def test_the_simulator_poisons_memory_and_defers_work():
    ops.ones(8, place="sim").numpy()
    assert np.isnan(ops.empty(8, place="sim").numpy()).all()
    x = ops.ones(8, place="sim")
    memory = phisdk.get_device("sim").view(x)
    assert np.isnan(memory).all()
    phisdk.synchronize("sim")
    assert (memory == 1).all()
