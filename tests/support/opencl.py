import pytest

import phisdk


def require_opencl():
    """Skip, with the reason and the cure, unless an OpenCL device opens."""
    pytest.importorskip("phisdk_opencl", reason="needs the plugin: pip install ./plugins/opencl")
    try:
        return phisdk.get_device("opencl")
    except phisdk.errors.UnavailableError as error:
        pytest.skip(str(error))
