import pytest

from support.installing import EXAMPLES, link_project


@pytest.fixture(scope="session")
def examples_path(tmp_path_factory):
    """The import path on which the example plugins are installed."""
    return link_project(EXAMPLES, tmp_path_factory.mktemp("examples"))


@pytest.fixture
def examples(examples_path, monkeypatch):
    """Lets the kit's worker process find the example plugins."""
    for folder in examples_path:
        monkeypatch.syspath_prepend(folder)
