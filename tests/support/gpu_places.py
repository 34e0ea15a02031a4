"""Where the gpu plugin's tests run. tests/gpu/conftest.py has a fixture for each."""

import pytest

PLACES = [
    "gpu_interp",
    "as_h100",
    pytest.param("compiled_too", marks=pytest.mark.slow),
    pytest.param("gpu", marks=pytest.mark.gpu),
]
