"""Moving values between NumPy, phisdk and PyTorch's CPU tensors, narrow floats included."""

import numpy as np
import torch

import phisdk


def to_torch(value):
    """A CPU torch tensor with a copy of the values of an array or a phisdk tensor."""
    if isinstance(value, (list, tuple)):
        return type(value)(map(to_torch, value))
    if isinstance(value, phisdk.DataType):
        return getattr(torch, value.name)
    if not isinstance(value, (np.ndarray, phisdk.Tensor)):
        return value
    array = np.array(value, order="C")
    dtype = getattr(torch, array.dtype.name)
    if array.dtype.kind in "Vf" and array.itemsize <= 2:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
    return torch.from_numpy(array)


def to_phisdk(value, place):
    if isinstance(value, list):
        return [to_phisdk(item, place) for item in value]
    if isinstance(value, torch.Tensor):
        wide = value.float() if value.is_floating_point() and value.itemsize <= 2 else value
        return phisdk.tensor(wide.detach().numpy(), place, value.dtype)
    return phisdk.tensor(value, place) if isinstance(value, np.ndarray) else value


def assert_matches(actual, expected, **tolerance):
    """Same shape, dtype and values as what PyTorch computed."""
    torch.testing.assert_close(to_torch(actual), expected, equal_nan=True, **tolerance)
