"""The backends that compile C."""

import os
from functools import cache
from unittest import mock

import pytest

import phisdk
from support.opencl import require_opencl

COMPILING_PLACES = ["cc", "opencl", "opencl_groups"]


def require_cc():
    try:
        return phisdk.get_device("cc")
    except phisdk.errors.UnavailableError as error:
        pytest.skip(str(error))


@cache
def _register_opencl_groups():
    """The OpenCL plugin with a GPU's schedules, whatever its device is."""
    from phisdk_opencl import _load, backend

    name = "opencl_groups"
    phisdk.register_backend(phisdk.Backend(name, backend.device, api=1, load=_load))
    with mock.patch.dict(os.environ, PHISDK_OPENCL_SCHEDULE="gpu"):
        phisdk.get_device(name)


def open_place(name):
    """Returns `name`, or skips the test with the reason and the cure."""
    if name == "cc":
        require_cc()
    elif name.startswith("opencl"):
        require_opencl()
    if name == "opencl_groups":
        _register_opencl_groups()
    return name
