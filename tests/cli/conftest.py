import json
from types import SimpleNamespace

import pytest

from phisdk.cli import main


@pytest.fixture
def cli(capsys):
    """Runs `phisdk` in this process."""

    def run(*args):
        capsys.readouterr()
        status = main([str(arg) for arg in args])
        out, err = capsys.readouterr()
        report = json.loads(out) if "--json" in args else None
        return SimpleNamespace(status=status, out=out, err=err, report=report)

    return run
