"""The conformance kit as a pytest plugin. It imports phisdk only once a test asks for it.

@pytest.mark.conforms("acme")
def test_conformance(conformance):
    conformance()
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from phisdk.testing import Result, Session

_CHOICES = ("ops", "dtypes", "checks")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("phisdk", "phisdk conformance kit")
    for name in _CHOICES:
        group.addoption(f"--phisdk-{name}", default="", help=f"only these {name}, comma-separated")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "conforms(backend, ops=(), dtypes=(), checks=(), timeout=120): repeat a test that takes "
        "the `conformance` fixture for each check of a phisdk backend",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("conforms")
    if marker is None or "conformance" not in metafunc.fixturenames:
        return
    from phisdk.testing import Session

    typed = {name: metafunc.config.getoption(f"--phisdk-{name}") for name in _CHOICES}
    options: dict[str, Any] = {**marker.kwargs, **{k: v for k, v in typed.items() if v}}
    ops, dtypes = options.pop("ops", ()), options.pop("dtypes", ())
    # The worker starts again for the first test, so that a deselected backend holds no device.
    with Session(*marker.args, **options) as session:
        names = session.names(ops, dtypes)
    metafunc.config.add_cleanup(session.close)
    pairs = [(session, name) for name in names]
    metafunc.parametrize("conformance", pairs, ids=names, indirect=True)


@pytest.fixture
def conformance(request: pytest.FixtureRequest) -> Callable[[], Result]:
    """Runs one check of the backend that the test's `conforms` marker names."""
    if not hasattr(request, "param"):
        pytest.fail('mark the test with @pytest.mark.conforms("BACKEND")', pytrace=False)
    session: Session = request.param[0]

    def run() -> Result:
        result = session.run(request.param[1])
        request.node.user_properties.append(("phisdk", result.status))
        if result.status == "expected":
            pytest.xfail(result.note)
        if not result.ok:
            pytest.fail("\n".join(map(str, result.failures)), pytrace=False)
        return result

    return run
