"""A number that a dtype cannot hold is refused, on warm calls too."""

import numpy as np
import pytest

import phisdk
from phisdk import ops

STORES = {
    "full": lambda x, value: ops.full(x.shape, value, x.dtype),
    "full_like": ops.full_like,
    "fill_": ops.fill_,
    "pad": lambda x, value: ops.pad(x, (1, 0), value=value),
    "masked_fill": lambda x, value: ops.masked_fill(x, x == 0, value),
    "masked_fill_": lambda x, value: ops.masked_fill_(x, x == x, value),
}


@pytest.mark.parametrize("store", STORES.values(), ids=STORES)
@pytest.mark.parametrize(
    ("dtype", "held", "too_large"),
    [("uint8", 255, 300), ("float16", -np.inf, 1e10), ("int32", 7.0, np.nan), ("float32", 2, 1j)],
)
def test_overflow_is_refused_and_nothing_is_written(store, dtype, held, too_large):
    assert store(ops.zeros(2, dtype), held).tolist()[0] == held
    x = ops.zeros(2, dtype)
    with pytest.raises(phisdk.errors.InvalidArgumentError, match=f"{dtype} without overflow"):
        store(x, too_large)
    assert x.tolist() == [0, 0]


@pytest.mark.parametrize("unsigned", [np.uint16, np.uint32, np.uint64])
def test_wide_unsigned_arrays_come_in_by_a_cast(unsigned):
    array = np.array([0, 65535], unsigned)
    assert phisdk.tensor(array, dtype="int32").tolist() == [0, 65535]
    with pytest.raises(phisdk.errors.DTypeError, match="uint"):
        phisdk.tensor(array)
